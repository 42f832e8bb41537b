"""Dotted keys, and what each is in the schema."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any, Literal, get_args, get_origin

from conf.schema import Config
from conf.schema.setting import members


def kind_of(key: str) -> Literal["section", "setting"] | None:
    """A key inside a setting that is a mapping, such as `call.args.scale`, counts as a setting."""
    if (kind := type_of(key)) is None:
        return None
    return "section" if _is_a_section(kind) else "setting"


def type_of(key: str) -> Any:
    """None for a key that the schema lacks."""
    kind: Any = Config
    for name in key.split("."):
        if not _is_a_section(kind):
            return Any
        types = {item.name: item.type for item in members(kind)} if is_dataclass(kind) else {name: get_args(kind)[1]}
        if name not in types:
            return None
        kind = types[name]
    return kind


def flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested or dotted settings, by its dotted key. A setting that is a mapping stays whole."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value and kind_of(key.replace("+", "")) != "setting":
            yield from flattened(value, f"{key}.")
        else:
            yield key, value


def _is_a_section(kind: Any) -> bool:
    return is_dataclass(kind) or (get_origin(kind) is dict and is_dataclass(get_args(kind)[1]))
