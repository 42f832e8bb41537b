"""This module reads and applies overrides: `key=value`, `+key=value` for a new model or stage, and `~key`.

A user's files may also hold keys of their own, such as `lr`, for settings to refer to by `${...}`.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, is_dataclass, make_dataclass, replace
from functools import lru_cache, reduce
from typing import Any, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from conf.errors import Refusal, suggest
from conf.from_python import as_setting
from conf.keys import as_of_the_run, flattened, kind_of, type_of
from conf.loading.interpolations import REFERENCE
from conf.other_names import refuse_other_names
from conf.schema import Config
from conf.schema.setting import members
from conf.schema.task import RUN_WIDE

NAMED_ENTRIES = ("models", "tasks", "workflow.stages", "workflow.eval")  # where a misspelt name would make a new one
JUDGES_PLACE = re.compile(r"(models\.\w+)\.judge\.(url|base_url|api_base|endpoint|path)")
UNSET_VARIABLE = re.compile(r"Environment variable '(.+)' not found")
# One of these makes a new name a model, a stage or a task.
DEFINING = re.compile(
    r"path|function|url|op|judge\.rubric|(eval_)?data_path|data\.where.*|rollout\.(environment|harbor)"
)


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    adds: bool = False
    removes: bool = False


def parse_override(text: str) -> Override:
    """Parse one override. A value that Hydra rejects or takes for a sweep, such as a path with a comma, is text."""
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


def _apply_override(tree: DictConfig, override: Override) -> None:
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
            raise Refusal(
                f"~{override.key} removes nothing: only a model, a task, a stage or a mapping's entry can go."
            )
        del owner[name]
        return
    tree.merge_with(reduce(lambda value, key: {key: value}, reversed(path), override.value))
    if override.value == {}:  # merging it would change nothing
        owner = OmegaConf.select(tree, override.key)
        if isinstance(owner, DictConfig) and not is_dataclass(OmegaConf.get_type(owner)):
            owner.clear()


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def overrides_of(settings: Mapping[Any, Any]) -> list[Override]:
    """Return a nested or dotted dict as overrides. A new model or stage needs no `+` if it says what it is."""
    plain: Any = OmegaConf.to_container(settings, resolve=True) if isinstance(settings, DictConfig) else settings
    given = [(text.replace("+", "").lstrip("~"), text, value) for text, value in flattened(plain)]
    defined = {entry for key, _, _ in given if (entry := _entry_of(key)) and DEFINING.fullmatch(key[len(entry) + 1 :])}
    overrides = []
    for key, text, value in given:
        is_new = "+" in text or _entry_of(key) in defined
        overrides.append(Override(key, as_setting(key, value), adds=is_new, removes=text.startswith("~")))
    return overrides


def _entry_of(key: str) -> str:
    """Return the model or stage that `key` is a setting of, such as `models.policy`, or else an empty text."""
    found = re.match(rf"({'|'.join(NAMED_ENTRIES)})\.[^.]*", key)
    return found[0] if found else ""


def _find_own_keys(layers: list[dict[str, Any]], overrides: list[Override]) -> list[str]:
    """Return the user's own keys that some `${...}` refers to. Any other is refused as an unknown setting."""
    text = repr([*layers, *(override.value for override in overrides)])
    referred = {key.split(".")[0].split("[")[0] for dots, key in REFERENCE.findall(text) if not dots}
    names = {str(name) for layer in layers for name in layer}
    return sorted(name for name in names & referred if not kind_of(name) and name.isidentifier())


def _require_known(tree: DictConfig, override: Override) -> None:
    """Refuse a misspelt key of the user's own, which no schema would catch."""
    plain: Any = OmegaConf.to_container(tree)
    root = override.key.split(".")[0]
    known = [key for key, _ in flattened({root: plain[root]})]
    if not override.adds and not any(f"{key}.".startswith(f"{override.key}.") for key in known):
        raise Refusal(f"Your files have no '{override.key}'. {suggest(override.key, known)}")


def merged_settings(layers: list[dict[str, Any]], overrides: list[Override]) -> DictConfig:
    own_keys = _find_own_keys(layers, overrides)
    given = [key for layer in (*layers, *({one.key: one.value} for one in overrides)) for key, _ in flattened(layer)]
    workflow = layers[0].get("workflow", {}).get("name")
    refuse_other_names((key for key in given if key.split(".")[0] not in own_keys), workflow)
    tree = deepcopy(_defaults(tuple(own_keys)))
    tree.merge_with(*layers)
    for override in overrides:
        with explained(override.key):
            if override.key.split(".")[0] in own_keys:
                _require_known(tree, override)
            _apply_override(tree, _as_a_list_if_due(override))
    if any(override.key == "runtime.num_episode" for override in overrides):
        if any(override.key == "runtime.num_data_epochs" and override.value for override in overrides):
            raise Refusal("runtime.num_episode and runtime.num_data_epochs both say how long to train. Give one.")
        tree.runtime.num_data_epochs = None  # that of a file, or of the stored run, gives way
    return tree


@lru_cache
def _defaults(own_keys: tuple[str, ...]) -> DictConfig:
    own_fields: list[Any] = [(name, Any, field(default=None)) for name in own_keys]
    return OmegaConf.structured(make_dataclass("Config", own_fields, bases=(Config,)) if own_keys else Config)


def _as_a_list_if_due(override: Override) -> Override:
    """Take one text for a list of one. With a comma it might be one or several, so that is refused."""
    key, value = override.key, override.value
    if get_origin(type_of(key)) is dict and value and not isinstance(value, dict) and "${" not in str(value):
        raise Refusal(f"{key} gives each entry a name. Write {key}.NAME=VALUE for each.")
    if get_origin(type_of(key)) is not list or override.removes or not isinstance(value, str | int | float):
        return override
    if str(value).startswith("${"):
        return override
    if type_of(key) != list[str] or value == "" or "," in str(value):
        raise Refusal(f"{key} is a list. Write it as {key}=[A,B], with quotes around a text that has a comma.")
    return replace(override, value=[value])


@contextmanager
def explained(what: str = "The settings do not load") -> Iterator[None]:
    """Turn an error of Hydra or OmegaConf into a `Refusal` that names the setting and the fix."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise Refusal(_explain(error, what)) from error
    except (HydraException, YAMLError, OSError, ValueError, TypeError, RecursionError) as error:
        raise Refusal(f"{what}: " + str(error).split("\n\n")[0].strip()) from error


def _explain(error: OmegaConfBaseException, what: str) -> str:
    if isinstance(error, ConfigAttributeError | ConfigKeyError) and is_dataclass(error.object_type):
        siblings = [item.name for item in members(error.object_type)]
        if found := JUDGES_PLACE.fullmatch(str(error.full_key)):
            return f"There is no setting '{error.full_key}'. A judge is the model at {found[1]}.url or {found[1]}.path."
        if (of_the_run := as_of_the_run(str(error.full_key))) in RUN_WIDE:
            return f"{error.full_key} cannot differ between tasks. Set {of_the_run} for the whole run."
        return f"There is no setting '{error.full_key}'. {suggest(str(error.key), siblings)}"
    unset = UNSET_VARIABLE.search(str(error))
    if unset:
        return f"{error.full_key or what} takes its value from the variable {unset[1]}, which is not set. Export it."
    return f"{error.full_key or what}: {str(error).splitlines()[0]}"
