"""The readers of all formats share these types, and these limits on a row."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from conf.errors import Refusal

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # in UTF-8, a character has up to four
MAX_NESTING = 64
TOO_LARGE = f"the row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit"
TOO_DEEP = f"the row nests lists or objects more than {MAX_NESTING} deep, which is the limit"


class BadRow(Exception):
    """One row cannot be used. Whoever catches it knows the file and the line."""


Rows = Iterator[tuple[int, Any]]  # each row's line, and its value or a `BadRow`


@dataclass
class Origin:
    """An `Origin` is a file or a hub data set, with what its reader found out about it."""

    name: str
    format: str = ""
    layout: str = ""
    unit: str = "line"
    notes: list[str] = field(default_factory=list)
    folder: Path = field(default_factory=Path)  # from which the paths of images count

    def at(self, line: int) -> str:
        return f"{self.name}, {self.unit} {line}"

    def refusal(self, line: int, cause: object) -> Refusal:
        return Refusal(f"{self.at(line)}: {cause}.")


def bounded_lines(text: IO[str], origin: Origin) -> Iterator[str]:
    """Yield the lines, which end at CR or LF only and never at U+2028. Refuse an endless line before its end."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise origin.refusal(number, TOO_LARGE)
        yield line.removeprefix("\ufeff")  # joined files have a mark each


def checked(row: Any, source: str | None = None) -> Any:
    """Return `row`, or a `BadRow` if it is too large or too deep. `source` is its JSON text, which saves the walk."""
    if (_characters(row) if source is None else len(source)) > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LARGE)
    may_be_deep = source is None or source.count("[") + source.count("{") > MAX_NESTING
    return BadRow(TOO_DEEP) if may_be_deep and nests_too_deep(row) else row


def _characters(row: Any) -> int:
    waiting, characters = [row], 0
    while waiting and characters <= MAX_ROW_CHARACTERS:
        value = waiting.pop()
        characters += len(value) if isinstance(value, str) else 1
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
    return characters


def without_nulls(value: Any, spared: type | tuple[()] = ()) -> Any:
    """Remove the keys whose value is None, at any depth, except from dicts of the type `spared`."""
    if isinstance(value, dict) and not isinstance(value, spared):
        return {key: without_nulls(item, spared) for key, item in value.items() if item is not None}
    return [without_nulls(item, spared) for item in value] if isinstance(value, list) else value


def nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        members = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for group in members for item in group if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def folded(name: object) -> str:
    """Return a column's name in lower case, with underscores for its spaces."""
    return "_".join(str(name).lower().split())
