"""This module turns an environment's attributes into literals for the journal, and those into a copy for a reward.

A value that is no literal becomes a dict that names its class under `CLASS`. An attribute with no copy is `...`.
"""

import ast
import importlib
import inspect
import math
import sys
from abc import ABCMeta
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np

from conf.redaction import Redactor

CLASS, VALUE = "__class__", "__value__"
LARGEST_ATTRIBUTE = 2**20  # characters
MOST_VALUES = 2**16  # in one attribute. It also ends the walk of objects that hold each other
FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, set, dict)}
REBUILT: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "array": np.array,
    "deque": deque,
    "frozenset": frozenset,
    "Counter": Counter,
    "defaultdict": lambda value: defaultdict(FACTORIES.get(value[0]), value[1]),
}


def plain_attributes(instance: Any, redactor: Redactor) -> dict[str, str]:
    """Return the literal of each attribute and property of `instance`. JSON would make a tuple a list."""
    attributes = {CLASS: ascii(_name_of(type(instance)))}
    for name, value in _attributes(instance).items():
        attributes[name] = "..."
        with suppress(Exception):
            text = ascii(redactor.mask(_Literals(type(instance).__module__).of(value)))
            if len(text) <= LARGEST_ATTRIBUTE:
                ast.literal_eval(text)
                attributes[name] = text
    return attributes


def copy_of(attributes: dict[str, str]) -> Any:
    """Return an object with these attributes. It is of the original's class if this process can import that."""
    literals = {CLASS: "", **{name: ast.literal_eval(text) for name, text in attributes.items()}}
    return _rebuilt(literals)


class _Literals:
    def __init__(self, own_module: str) -> None:
        self._own_module, self._left = own_module, MOST_VALUES

    def of(self, value: Any) -> Any:
        self._left -= 1
        if self._left < 0:
            raise ValueError("too many values")
        if isinstance(value, Enum):
            return {CLASS: _name_of(type(value)), VALUE: self.of(value.value)}
        if isinstance(value, np.ndarray):
            return {CLASS: "array", VALUE: self.of(value.tolist())}
        if hasattr(value, "tolist"):
            return self.of(value.tolist())
        if isinstance(value, float) and not math.isfinite(value):
            return {CLASS: "float", VALUE: str(value)}
        if isinstance(value, str | bytes | int | float | None):
            return value
        if isinstance(value, dict):
            return self._of_dict(value)
        if isinstance(value, deque | frozenset):
            return {CLASS: type(value).__name__, VALUE: self.of(list(value))}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {CLASS: _name_of(type(value)), VALUE: self.of(tuple(value))}
        for kind in (list, tuple, set):
            if isinstance(value, kind):
                return kind(map(self.of, value))
        # A library's object, such as a client, may hold keys that nobody has named as secrets.
        is_data = is_dataclass(value) or isinstance(value, SimpleNamespace) or hasattr(type(value), "model_fields")
        if is_data or type(value).__module__ == self._own_module:
            return {CLASS: _name_of(type(value)), **self.of(_fields(value))}
        raise TypeError(f"a {type(value).__name__} is no plain data")

    def _of_dict(self, value: dict[Any, Any]) -> dict[Any, Any]:
        plain = {key.value if isinstance(key, Enum) else self.of(key): self.of(item) for key, item in value.items()}
        if isinstance(value, Counter):
            return {CLASS: "Counter", VALUE: plain}
        if isinstance(value, defaultdict):
            return {CLASS: "defaultdict", VALUE: (getattr(value.default_factory, "__name__", ""), plain)}
        # The policy may choose a dict's keys, and must not name a class with one.
        return {CLASS: "dict", VALUE: list(plain.items())} if CLASS in plain else plain


def _attributes(instance: Any) -> dict[str, Any]:
    values = {}
    for name in (name for name in dir(instance) if not name.startswith("__")):
        with suppress(Exception):  # a property may raise
            value = getattr(instance, name)
            if not inspect.isroutine(value):
                values[name] = value
    return values


def _fields(instance: Any) -> dict[str, Any]:
    return dict(vars(instance)) if hasattr(instance, "__dict__") else _attributes(instance)


def _rebuilt(literal: Any) -> Any:
    if type(literal) in (list, tuple):
        return type(literal)(map(_rebuilt, literal))
    if not isinstance(literal, dict):
        return literal
    values = {name: _rebuilt(item) for name, item in literal.items()}
    if CLASS not in values:
        return values
    name = values.pop(CLASS)
    if name == "dict":
        return dict(values[VALUE])
    if name in REBUILT:
        return REBUILT[name](values[VALUE])
    kind = _class_named(name)
    if VALUE not in values:
        return _instance(name, kind, values)
    if kind is None:
        return values[VALUE]
    return kind(values[VALUE]) if issubclass(kind, Enum) else kind(*values[VALUE])


def _instance(name: str, kind: type | None, values: dict[str, Any]) -> Any:
    """Return an instance of `kind`, with no call of its `__init__`. One that lacks an attribute is of a subclass."""
    has_plain_class = kind is not None and type(kind) in (type, ABCMeta) and kind.__new__ is object.__new__
    bases = (kind,) if kind and has_plain_class else ()
    is_whole = all(value is not ... for value in values.values())
    if bases and is_whole and not (hasattr(kind, "__del__") or hasattr(kind, "__slots__")):
        made = bases[0]
    else:
        # The subclass's members hide the original's properties, which may need what is lacking.
        members = {key: _missing(key) if value is ... else value for key, value in values.items()}
        members["__del__"] = lambda _: None
        made = type(name.rpartition(":")[2].rpartition(".")[2], bases, members)
    instance: Any = object.__new__(made)
    vars(instance).update({key: value for key, value in values.items() if value is not ...})
    return instance


def _missing(name: str) -> property:
    def fail(_: Any) -> None:
        # Not an AttributeError, which `getattr` with a default would hide.
        raise RuntimeError(
            f"The environment's `{name}` is too large or no plain data, so a reward has no copy of it. "
            "Use it in the environment's `get_reward`, or give the reward what it needs as a property."
        )

    return property(fail)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _class_named(name: str) -> type | None:
    """Return the class or None. A `file.py:name` has another module name where a reward imports it itself."""
    module_name, _, path = name.partition(":")
    with suppress(Exception):
        module = sys.modules.get(module_name) or importlib.import_module(module_name.removeprefix("rota_user_"))
        kind: Any = reduce(getattr, path.split("."), module)
        return kind if isinstance(kind, type) else None
    return None
