"""A `Change` maps dotted keys to new values. It can be applied to a copy of the settings, or written as overrides."""

import copy
import json
import shlex
from collections.abc import Mapping
from functools import reduce
from typing import Any

from conf.schema import Config

Change = dict[str, Any]


def value_of(config: Config, key: str) -> Any:
    return reduce(_member, key.split("."), config)


def changed(config: Config, change: Mapping[str, Any]) -> Config:
    """Return the changed settings. Only the sections on the way to a key are copied, since a search makes thousands."""
    copies: dict[tuple[str, ...], Any] = {(): copy.copy(config)}
    for key, value in change.items():
        *parents, name = key.split(".")
        for depth in range(1, len(parents) + 1):
            if (path := tuple(parents[:depth])) not in copies:
                copies[path] = copy.copy(_member(copies[path[:-1]], path[-1]))
                _put(copies[path[:-1]], path[-1], copies[path])
        _put(copies[tuple(parents)], name, value)
    result: Config = copies[()]
    return result


def as_overrides(change: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_shown(value)}" for key, value in change.items()]


def as_line(change: Mapping[str, Any]) -> str:
    """Return the overrides, quoted for a shell."""
    return shlex.join(as_overrides(change))


def _member(section: Any, name: str) -> Any:
    return section[name] if isinstance(section, dict) else getattr(section, name)


def _put(section: Any, name: str, value: Any) -> None:
    if isinstance(section, dict):
        section[name] = value
    else:
        setattr(section, name, value)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_shown, value))}]"
    return value if isinstance(value, str) else json.dumps(value)
