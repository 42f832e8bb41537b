"""This module turns the overrides of `--multirun` into the points of a sweep, each with a name."""

import hashlib
import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass

from hydra._internal.grammar.grammar_functions import Glob
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from conf.errors import Refusal
from conf.load import load_settings, swept_in_files
from conf.loading.compose import Sources
from conf.schema import Config
from conf.secrets import scrub

MOST_POINTS, LONGEST_NAME = 1000, 100


@dataclass(frozen=True)
class SweepPoint:
    name: str  # for its directory. It depends on its own values only, so a sweep may grow and be started again
    swept: list[str]  # the overrides that set it apart
    config: Config


def load_sweep(overrides: list[str], sources: Sources, workflow: str | None) -> list[SweepPoint]:
    """Return a point for every combination. As in Hydra, the last sweep varies fastest."""
    axes = [_choices(text, sources) for text in overrides]
    typed = {_key(text) for text in overrides}
    in_files = swept_in_files([axis[0] for axis in axes], sources, workflow)
    axes = [_choices(text, sources) for text in in_files if _key(text) not in typed] + axes
    if (count := math.prod(map(len, axes))) > MOST_POINTS:
        raise Refusal(f"The sweep has at least {count:,} points, and the limit is {MOST_POINTS:,}.")
    labels = _labels([_key(axis[0]) for axis in axes if len(axis) > 1])
    points = []
    for combination in itertools.product(*axes):
        swept = [text for text, axis in zip(combination, axes, strict=True) if len(axis) > 1]
        try:
            config = load_settings(combination, sources, workflow, sweeping=True)
        except Refusal as refusal:
            raise Refusal(f"At {' '.join(swept)}: {refusal}" if swept else str(refusal)) from None
        points.append(SweepPoint(_name(labels, swept, config), swept, config))
    return points


def _key(text: str) -> str:
    return text.partition("=")[0].lstrip("+~")


def _choices(text: str, sources: Sources) -> list[str]:
    prefixed, _, raw = text.partition("=")
    try:
        parsed = OverridesParser.create().parse_override(f"key={raw}")
    except (HydraException, RecursionError):  # such as a path with an accent, which the grammar lacks
        values = [raw] if re.search(r"""[\[{("']""", raw) else raw.split(",")
    else:
        if not parsed.is_sweep_override():
            return [text]
        if isinstance(pattern := parsed._value, Glob):
            values = pattern.filter(sources.options(_key(text)))
        elif parsed.is_discrete_sweep():
            values = list(itertools.islice(parsed.sweep_string_iterator(), MOST_POINTS + 1))
        else:
            raise Refusal(f"'{text}' has no end of values. List them, as in 1,2,3, or use range(START,STOP,STEP).")
    if not values:
        raise Refusal(f"'{text}' sweeps over nothing.")
    if repeated := [value for value, times in Counter(values).items() if times > 1]:
        raise Refusal(f"'{text}' has the value {repeated[0]} twice.")
    return [f"{prefixed}={value}" for value in values]


def _labels(keys: list[str]) -> list[str]:
    if repeated := [key for key, times in Counter(keys).items() if times > 1]:
        raise Refusal(f"{repeated[0]} is swept twice. Give all its values at once.")
    ends = [key.rpartition(".")[2] for key in keys]
    return [end if ends.count(end) == 1 else key for key, end in zip(keys, ends, strict=True)]


def _name(labels: list[str], swept: list[str], config: Config) -> str:
    """Return a folder's name without `=` and `,`, so that it can stand in a later override."""
    whole = "_".join(f"{label}-{text.partition('=')[2]}" for label, text in zip(labels, swept, strict=True))
    safe = re.sub(r"[^\w.+-]+", "-", scrub(whole, config), flags=re.ASCII).strip("-")
    if safe == whole and len(safe) <= LONGEST_NAME:
        return safe or "run"
    return f"{safe[-LONGEST_NAME:].lstrip('-.')}-{hashlib.sha256(ascii(whole).encode()).hexdigest()[:6]}"
