"""This module declares settings and their sections, lists them, and freezes them."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import Field, FrozenInstanceError, dataclass, field, fields, is_dataclass, replace
from functools import partial
from typing import Any, NoReturn, Self


@dataclass(frozen=True)
class Rules:
    doc: str
    choices: tuple[Any, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    changeable: bool = False


def _refuse_a_change(*_: Any, **__: Any) -> NoReturn:
    raise FrozenInstanceError("A run's settings cannot change once it is launched. Change a copy.deepcopy of them.")


class FrozenDict(dict[Any, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_a_change

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class FrozenList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_a_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_a_change

    def __reduce__(self) -> Any:
        return list, (list(self),)


@dataclass
class ConfigSection:
    """A `ConfigSection` takes assignments unless `frozen` made it. A copy of a frozen section takes them again."""

    __slots__ = ("_is_frozen",)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, "_is_frozen"):
            _refuse_a_change()
        if name not in self.__dataclass_fields__ and name != "_is_frozen":
            raise AttributeError(f"{type(self).__name__} has no setting '{name}'.", name=name, obj=self)
        super().__setattr__(name, value)

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))  # `replace` would check each field, and a search makes thousands of copies
        vars(copy).update(vars(self))
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return replace(self, **deepcopy(vars(self), memo))


def frozen(value: Any) -> Any:
    """Return a read-only copy of a section. What lies inside a list or mapping stays plain, for users' functions."""
    if isinstance(value, ConfigSection) and not hasattr(value, "_is_frozen"):
        value = replace(value, **{name: frozen(item) for name, item in vars(value).items()})
        value._is_frozen = True
    elif type(value) is dict:
        value = FrozenDict({key: frozen(item) if is_dataclass(item) else deepcopy(item) for key, item in value.items()})
    return FrozenList(deepcopy(value)) if type(value) is list else value


def setting(default: Any, doc: str, **rules: Any) -> Any:
    metadata = {"rules": Rules(doc, **rules)}
    if isinstance(default, list | dict):
        return field(default_factory=partial(deepcopy, default), metadata=metadata)
    return field(default=default, metadata=metadata)


def changeable(default: Any, doc: str, **rules: Any) -> Any:
    """Declare a setting that any launch of a stored run may change, since the stored work keeps its meaning."""
    return setting(default, doc, changeable=True, **rules)


def no_setting(default: Callable[[], Any]) -> Any:
    """Declare a field that travels with the settings, and that users neither give nor see."""
    return field(default_factory=default, repr=False, compare=False, metadata={"omegaconf_ignore": True})


def members(section: Any) -> list[Field[Any]]:
    """Return the fields of `section` that are settings, or sections of settings."""
    return [item for item in fields(section) if not item.metadata.get("omegaconf_ignore")]


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Rules]]:
    """Yield the dotted key, the value and the rules of every setting below `section`."""
    for item in members(section):
        key, value = prefix + item.name, getattr(section, item.name)
        if "rules" in item.metadata:
            yield key, value, item.metadata["rules"]
        elif is_dataclass(value):
            yield from walk(value, f"{key}.")
        else:
            for name, member in value.items():
                yield from walk(member, f"{key}.{name}.")


def values_of(section: Any) -> dict[str, Any]:
    return {key: value for key, value, _ in walk(section)}
