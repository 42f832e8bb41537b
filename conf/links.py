"""Keeps a workflow's `${other.setting}` alive in a stored run, whose settings are plain values.

A stage with `when: ${algorithm.kl_coef}` must go on following that setting when a resume changes it.
"""

import copy
import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

LINK = re.compile(r"\$\{(\w+(?:\.\w+)+)\}")
# The first release stored no links. These are those of its workflows.
FIRST_LINKS = {
    "workflow.stages.reference.when": "algorithm.kl_coef",
    "workflow.stages.reward.sum_of": "algorithm.rewards",
    "workflow.eval.reward.sum_of": "algorithm.rewards",
}


def find_links(tree: Any, key: str) -> Iterator[tuple[str, str]]:
    """In settings that are not resolved yet: each one that is nothing but another, with that other."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            yield from find_links(value, f"{key}.{name}")
    elif isinstance(tree, str) and (link := LINK.fullmatch(tree)):
        yield key, link[1]


def with_links(stored: dict[str, Any]) -> dict[str, Any]:
    """A link whose two ends differ was cut by a program that set one of them."""
    linked = copy.deepcopy(stored)
    for key, source in stored["workflow"].get("links", FIRST_LINKS).items():
        parent, _, name = key.rpartition(".")
        value, followed = _look_up(stored, key), _look_up(stored, source)
        if value is not None and value == followed and type(value) is type(followed):
            _look_up(linked, parent)[name] = f"${{{source}}}"
    return linked


def _look_up(tree: Any, key: str) -> Any:
    return reduce(lambda at, name: at.get(name) if isinstance(at, dict) else None, key.split("."), tree)
