"""What the readers share: a row with its place, the limits on one, and the notes on what was read."""

from collections.abc import Iterator
from dataclasses import dataclass, field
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
    """A file or a hub data set, and what its reader found out about it."""

    name: str
    format: str = ""
    layout: str = ""
    unit: str = "line"
    notes: list[str] = field(default_factory=list)

    def at(self, line: int) -> str:
        return f"{self.name}, {self.unit} {line}"

    def refusal(self, line: int, cause: object) -> Refusal:
        return Refusal(f"{self.at(line)}: {cause}.")


def bounded_lines(text: IO[str], origin: Origin) -> Iterator[str]:
    """Lines end at CR or LF only, never at U+2028 or the like. An endless one is not read to its end."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise origin.refusal(number, TOO_LARGE)
        yield line.removeprefix("\ufeff")  # joined files have a mark each


def checked_size(row: Any) -> Any:
    """Return a row that was not read as a line of text, or a `BadRow` if its texts are over the limit together."""
    waiting, characters = [row], 0
    while waiting and characters <= MAX_ROW_CHARACTERS:
        value = waiting.pop()
        characters += len(value) if isinstance(value, str) else 1
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
    return BadRow(TOO_LARGE) if characters > MAX_ROW_CHARACTERS else row


def nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        members = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [item for group in members for item in group if isinstance(item, dict | list)]):
            return False
    return True


def folded(name: object) -> str:
    """A column's name, without the differences that people do not mean."""
    return "_".join(str(name).lower().split())
