"""This module bounds what `${...}` expands to, notes the variables that it reads, and keeps a workflow's links.

A stored run has plain values, but `when: ${algorithm.kl_coef}` must follow that setting when a resume changes it.
"""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from omegaconf import OmegaConf
from omegaconf.resolvers import oc

from conf.errors import Refusal
from conf.keys import leaves, look_up
from conf.redaction import SHORTEST_SECRET, Redactor

MAX_REFERENCES = 2_000
REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)")
KeyPath = tuple[str, ...]
LINK = re.compile(r"\$\{(\w+(?:\.\w+)+)\}")
_noted: ContextVar[dict[str, str] | None] = ContextVar("noted", default=None)


def check_interpolations(tree: Any) -> None:
    """Refuse an unresolved `tree` that expands too far. Ten lines can otherwise stand for gigabytes."""
    references: dict[KeyPath, list[KeyPath]] = {}
    for path, value in leaves(tree):
        place = tuple(map(str, path))
        if found := REFERENCE.findall(str(value)):
            references[place] = [(*place[: -len(dots)], *re.findall(r"[\w-]+", key)) for dots, key in found]
    waiting: list[tuple[KeyPath, tuple[KeyPath, ...]]] = [(place, (place,)) for place in references]
    count = 0
    while waiting:
        place, chain = waiting.pop()
        for target in references[place]:
            count += 1
            if count > MAX_REFERENCES:
                raise Refusal(
                    f"{'.'.join(chain[0])}: the settings expand beyond the limit of {MAX_REFERENCES:,} `${{...}}`."
                )
            # A reference may be to a section, or lead through another reference. OmegaConf reports a cycle itself.
            reached = [other for other in references if other[: len(target)] == target[: len(other)]]
            waiting += [(other, (*chain, other)) for other in reached if other not in chain]


def find_links(tree: dict[str, Any], section: str) -> dict[str, str]:
    """Return each key of an unresolved `section` whose whole value is `${other.setting}`, with that other key."""
    found = {path: LINK.fullmatch(str(value)) for path, value in leaves(tree[section], (section,))}
    return {".".join(map(str, path)): link[1] for path, link in found.items() if link and int not in map(type, path)}


def with_links(stored: dict[str, Any]) -> dict[str, Any]:
    """Return `stored` with its links as `${...}` again, except where a program has set the two ends apart."""
    linked = copy.deepcopy(stored)
    for key, source in stored["workflow"]["links"].items():
        parent, _, name = key.rpartition(".")
        value, followed = look_up(stored, key), look_up(stored, source)
        if value is not None and value == followed and type(value) is type(followed):
            look_up(linked, parent)[name] = f"${{{source}}}"
    return linked


@contextmanager
def noting_variables() -> Iterator[dict[str, str]]:
    """Yield a dict that gains each variable that OmegaConf reads, unless its value is a number or is short.

    OmegaConf has one table of resolvers for a process. Outside this block, `oc.env` does just what it did before.
    """
    OmegaConf.register_new_resolver("oc.env", _read_variable, replace=True)
    variables: dict[str, str] = {}
    token = _noted.set(variables)
    try:
        yield variables
    except Refusal as refusal:
        if not variables:
            raise
        raise Refusal(Redactor(variables).scrub(str(refusal))) from None  # it may quote a value that does not fit
    finally:
        _noted.reset(token)


def _read_variable(name: str, *default: Any) -> str | None:
    value, noted = oc.env(name, *default), _noted.get()
    if noted is not None and name in os.environ and value and len(value) >= SHORTEST_SECRET:
        try:
            float(value)
        except ValueError:
            noted[name] = value
    return value
