"""Overrides in Hydra's grammar: `key=value`, `+key=value` for a new model or stage, and `~key` to remove one."""

from dataclasses import dataclass, is_dataclass
from functools import reduce
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from conf.errors import Refusal, suggest

NAMED_ENTRIES = ("models", "workflow.stages", "workflow.eval")  # where a misspelt name would make a new one


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    adds: bool = False
    removes: bool = False


def parse_override(text: str) -> Override:
    """A value that the grammar rejects or takes for a sweep, such as a path with an accent or a comma, is text."""
    prefixed, equals, raw = text.partition("=")
    key = prefixed.lstrip("+~")
    if not key or not (equals or text.startswith("~")):
        raise Refusal(f"'{text}' is not a setting. Write key=value, such as runtime.num_episode=10.")
    value: Any = raw
    try:
        parsed = OverridesParser.create().parse_override(f"key={raw}")
        if not parsed.is_sweep_override():
            value = parsed.value()
    except (HydraException, RecursionError):
        if raw.startswith(("[", "{")):
            raise Refusal(
                f"The value of '{key}' is not a well-formed list or mapping. A text in it may need quotes, and the "
                """whole another pair for the shell: 'KEY=["<a>","b c"]'."""
            ) from None
    return Override(key, value, adds=text.startswith("+"), removes=text.startswith("~"))


def apply_override(tree: DictConfig, override: Override) -> None:
    *parents, name = path = override.key.split(".")
    for home in NAMED_ENTRIES:
        if override.key.startswith(f"{home}.") and not override.adds:
            entry, known = path[home.count(".") + 1], list(OmegaConf.select(tree, home))
            if entry not in known:
                raise Refusal(
                    f"There is no {home}.{entry}. {suggest(entry, known)} To add it, write +{override.key}=..."
                )
    if override.removes:
        owner = OmegaConf.select(tree, ".".join(parents))
        if not isinstance(owner, DictConfig) or is_dataclass(OmegaConf.get_type(owner)) or name not in list(owner):
            raise Refusal(f"~{override.key} removes nothing: only a model, a stage or a mapping's entry can go.")
        del owner[name]
        return
    tree.merge_with(reduce(lambda value, key: {key: value}, reversed(path), override.value))
    if override.value == {}:  # merging it would change nothing
        owner = OmegaConf.select(tree, override.key)
        if isinstance(owner, DictConfig) and not is_dataclass(OmegaConf.get_type(owner)):
            owner.clear()


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
