"""This module turns what was typed into a run form into overrides, as the command line would have them."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from conf.errors import Refusal
from conf.keys import kind_of
from conf.loading.overrides import parse_override, quoted
from stages.rewards.functions import BUILT_IN

# An override may end at a line's end, or at spaces before a word that looks like a key.
BREAK = re.compile(r"\s*\n\s*|[ \t]+(?=\+*(?P<key>\w+(?:\.[\w.]+)?)=|~(?P<removed>\w+\.))")
GROUPS = ("workflow", "experiment")


def filled(text: str | None) -> str:
    """Return a field's text. The form sends null, nothing or spaces for a field that looks empty."""
    return (text or "").strip()


def required(name: str, text: str | None, meaning: str) -> str:
    if not filled(text):
        raise Refusal(f"The field {name} is empty. Give {meaning}.")
    return filled(text)


def overrides_from(
    fields: Mapping[str, str | int | None], boxes: Sequence[str | None] | None, steps: Collection[str] = ()
) -> list[str]:
    """Return an override for each of the `fields` that is filled, by its key, and then those in the `boxes`.

    A key may begin with one of a recipe's `steps`.
    """
    typed = [override for box in boxes or () for override in _split(filled(box), steps)]
    values = {key: filled(value) if isinstance(value, str) else value for key, value in fields.items()}
    given = {key: value for key, value in values.items() if value not in (None, "")}
    for override in map(parse_override, typed):
        if override.key in given and override.value != given[override.key]:
            raise Refusal(f"{override.key} has one value in its own field, and another in overrides. Give one.")
    return [f"{key}={quoted(value) if isinstance(value, str) else value}" for key, value in given.items()] + typed


def reward_fields(reward: str | None) -> tuple[list[str], dict[str, str]]:
    """Return the overrides that clear the experiment's reward, of whatever kind, and the field that sets `reward`."""
    reward = filled(reward)
    if not reward:
        return [], {}
    if reward.startswith(("http://", "https://")):
        kind = "url"
    elif reward.rstrip(": ").endswith(".py"):
        file = reward.rstrip(": ")
        raise Refusal(f"The field reward names the file '{file}', but no function in it. Write {file}:FUNCTION.")
    elif reward in BUILT_IN or (":" in reward and not reward.startswith("random:") and not os.path.exists(reward)):
        kind = "function"
    else:
        kind = "path"
    cleared = [f"models.reward.{other}=null" for other in ("url", "function") if other != kind]
    return cleared, {f"models.reward.{kind}": reward}


def _split(box: str, steps: Collection[str]) -> Iterator[str]:
    """Yield the overrides in one box. A value in quotes or brackets stays whole, over several lines too."""
    breaks = [found.end() for found in BREAK.finditer(box) if _begins_an_override(found, steps)]
    pieces = [box[start:end] for start, end in pairwise([0, *breaks, len(box)])] if box else []
    while pieces:
        joined = (_on_one_line("".join(pieces[:count]).strip()) for count in range(1, len(pieces) + 1))
        whole = ((count, text) for count, text in enumerate(joined, 1) if not _is_unclosed(text))
        count, override = next(whole, (1, pieces[0].strip()))
        del pieces[:count]
        yield override


def _begins_an_override(found: re.Match[str], steps: Collection[str]) -> bool:
    key = found["key"] or found["removed"]
    if key is None or key in GROUPS:
        return True
    first = key.partition(".")[0]
    return "." in key and (first in steps or kind_of(first) is not None)


def _on_one_line(override: str) -> str:
    """Drop the line breaks between the items of a list or a mapping, which Hydra does not take."""
    if override.partition("=")[2].startswith(("[", "{")):
        return re.sub(r"""('[^']*'|"[^"]*")|\s*\n\s*""", lambda found: found[1] or " ", override)
    return override


def _is_unclosed(override: str) -> bool:
    value = override.partition("=")[2]
    if value.startswith(("'", '"', "[", "{")):
        try:
            OverridesParser.create().parse_override(f"key={value}")
        except (HydraException, RecursionError):
            return True
    return False
