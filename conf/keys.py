"""This module reads and replaces settings by their dotted keys."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass, replace
from functools import reduce
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from conf.schema import Config, ModelConfig
from conf.schema.setting import members
from conf.schema.task import TaskConfig
from conf.schema.workflow import StageConfig

OF_A_TASK = re.compile(r"tasks\.[^.]+\.(?=(data|sampling|rollout)\.)")
NEW_ENTRIES = {"models": ModelConfig, "tasks": TaskConfig, "workflow": StageConfig}


def kind_of(key: str) -> Literal["section", "setting"] | None:
    """Return what `key` names. A key inside a mapping, such as `call.args.scale`, counts as a setting."""
    if (kind := type_of(key)) is None:
        return None
    return "section" if _is_a_section(kind) else "setting"


def type_of(key: str) -> Any:
    """Return the type of `key`, or None if the schema lacks it."""
    kind: Any = Config
    for name in key.split("."):
        if not _is_a_section(kind):
            return Any
        types = {item.name: item.type for item in members(kind)} if is_dataclass(kind) else {name: get_args(kind)[1]}
        if name not in types:
            return None
        kind = types[name]
    is_optional_collection = isinstance(kind, UnionType) and get_origin(get_args(kind)[0]) in (list, dict)
    return get_args(kind)[0] if is_optional_collection else kind


def as_of_the_run(key: str) -> str:
    """Return the run's setting that a task's `key` overrides, or any other key as it is."""
    return OF_A_TASK.sub("", key, count=1) if key.startswith("tasks.") else key


def flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested or dotted settings by its dotted key. A setting that is a mapping stays whole."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value and kind_of(key.replace("+", "")) != "setting":
            yield from flattened(value, f"{key}.")
        else:
            yield key, value


def leaves(tree: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Yield each plain value in nested dicts and lists, with its path. Only a list's index is an `int` there."""
    if isinstance(tree, dict):
        for name, item in tree.items():
            yield from leaves(item, (*path, str(name)))
    elif isinstance(tree, list | tuple):
        for index, item in enumerate(tree):
            yield from leaves(item, (*path, index))
    else:
        yield path, tree


def look_up(tree: Any, key: str, default: Any = None) -> Any:
    return reduce(lambda at, name: at.get(name, default) if isinstance(at, dict) else default, key.split("."), tree)


def with_settings(config: Config, values: Mapping[str, Any]) -> Config:
    """Return `config` with other values for these dotted keys. Unchanged sections are shared with `config`.

    A model, a task or a stage that `config` lacks is added.
    """

    def changed(section: Any, path: list[str], value: Any, new_entry: type) -> Any:
        if not path:
            return value
        name, *rest = path
        if isinstance(section, dict):
            return section | {name: changed(section.get(name) or new_entry(), rest, value, new_entry)}
        return replace(section, **{name: changed(getattr(section, name), rest, value, new_entry)})

    for key, value in values.items():
        config = changed(config, key.split("."), value, NEW_ENTRIES.get(key.partition(".")[0], dict))
    return config


def _is_a_section(kind: Any) -> bool:
    return is_dataclass(kind) or (get_origin(kind) is dict and is_dataclass(get_args(kind)[1]))


def is_url(reference: object) -> bool:
    """Return whether a setting that may name code, as `rollout.environment` does, names a server."""
    return isinstance(reference, str) and "://" in reference
