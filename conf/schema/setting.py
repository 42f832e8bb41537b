"""How a setting is declared: its default, its meaning, its range, and whether a resumed run may change it."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any


@dataclass(frozen=True)
class Rules:
    doc: str
    choices: tuple[Any, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    changeable: bool = False  # True where a new value leaves the meaning of stored work as it is


def setting(default: Any, doc: str, **rules: Any) -> Any:
    metadata = {"rules": Rules(doc, **rules)}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def no_setting(default: Callable[[], Any]) -> Any:
    """Declare a field that travels with the settings, and that users neither give nor see."""
    return field(default_factory=default, repr=False, compare=False, metadata={"omegaconf_ignore": True})


def members(section: Any) -> list[Field[Any]]:
    """Return the fields of `section` that are settings, or sections of settings."""
    return [item for item in fields(section) if not item.metadata.get("omegaconf_ignore")]


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Rules]]:
    """Every setting below `section`, as its dotted key, value and rules."""
    for item in members(section):
        key, value = prefix + item.name, getattr(section, item.name)
        if "rules" in item.metadata:
            yield key, value, item.metadata["rules"]
        elif is_dataclass(value):
            yield from walk(value, f"{key}.")
        else:
            for name, member in value.items():
                yield from walk(member, f"{key}.{name}.")
