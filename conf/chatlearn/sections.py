"""A part of a configuration whose keys are ticked off as they are taken, so that the rest can be reported."""

import math
from collections.abc import Iterator
from typing import Any

from conf.chatlearn.dialect import Leaf, Tree, typed
from conf.errors import Refusal

SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
KINDS = {int: "a whole number", float: "a number", bool: "True or False", str: "a text"}


class Section:
    def __init__(self, name: str, *trees: Tree) -> None:
        """A later tree wins, except where its value is null."""
        self.name = name
        self.leaves: dict[str, Leaf] = {}
        for key, leaf in (item for tree in trees for item in _flattened(tree)):
            if leaf.value is not None or key not in self.leaves:
                self.leaves[key] = leaf
        self._taken: set[str] = set()

    def take(self, kind: type, *keys: str) -> Any:
        """The value of the first of these spellings that has one, or None."""
        self._taken.update(keys)
        found = [self._converted(key, kind) for key in keys if key in self.leaves]
        return next((value for value in found if value is not None), None)

    def unset(self, *keys: str) -> str | None:
        """The variable that one of these keys lacks."""
        return next((leaf.unset for key in keys if (leaf := self.leaves.get(key)) and leaf.unset), None)

    def rest(self) -> dict[str, Leaf]:
        return {key: leaf for key, leaf in self.leaves.items() if key not in self._taken}

    def _converted(self, key: str, kind: type) -> Any:
        leaf = self.leaves[key]
        value = typed(leaf.value) if isinstance(leaf.value, str) and kind is not list else leaf.value
        if value is None:
            return None
        if kind is list:
            items = value if isinstance(value, list) else [leaf.text]
            if all(isinstance(item, str | int | float) or _are_names(item) for item in items):
                return items
        elif kind is str and not isinstance(leaf.value, list):
            return leaf.text
        elif kind is bool and str(value).lower() in SWITCHES:
            return SWITCHES[str(value).lower()]
        elif kind in (int, float) and type(value) in (int, float) and math.isfinite(value) and kind(value) == value:
            return kind(value)
        wanted = KINDS.get(kind, "a name or a list of names")
        raise Refusal(f"{leaf.place}: {self.name}.{key} is {leaf.text[:60]!r}; it must be {wanted}.")


def _are_names(item: Any) -> bool:
    return isinstance(item, list) and all(isinstance(name, str) for name in item)


def _flattened(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Leaf]]:
    for key, item in tree.items():
        if isinstance(item, dict):
            yield from _flattened(item, f"{prefix}{key}.")
        else:
            yield prefix + key, item
