"""Keeps a workflow's `${other.setting}` alive in a stored run, whose settings are plain values.

A stage with `when: ${algorithm.kl_coef}` must go on following that setting when a resume changes it.
"""

import copy
import re
from typing import Any

from conf.schema.setting import leaves, look_up

LINK = re.compile(r"\$\{(\w+(?:\.\w+)+)\}")


def find_links(tree: dict[str, Any], section: str) -> dict[str, str]:
    """Return each key of an unresolved `section` whose whole value is `${other.setting}`, with that other key."""
    found = {path: LINK.fullmatch(str(value)) for path, value in leaves(tree[section], (section,))}
    return {".".join(map(str, path)): link[1] for path, link in found.items() if link and int not in map(type, path)}


def with_links(stored: dict[str, Any]) -> dict[str, Any]:
    """A link whose two ends differ was cut by a program that set one of them."""
    linked = copy.deepcopy(stored)
    for key, source in stored["workflow"]["links"].items():
        parent, _, name = key.rpartition(".")
        value, followed = look_up(stored, key), look_up(stored, source)
        if value is not None and value == followed and type(value) is type(followed):
            look_up(linked, parent)[name] = f"${{{source}}}"
    return linked
