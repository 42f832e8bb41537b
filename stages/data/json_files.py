"""This module reads JSON Lines, arrays and indented objects, a row at a time."""

import json
import re
from itertools import chain, islice
from typing import IO, Any

from conf.errors import Refusal
from stages.data.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, BadRow, Origin, Rows, bounded_lines, checked

DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string is clear enough
BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
BLOCK = 2**20
WRAPPERS = ("data", "rows", "records", "items", "examples", "prompts", "train")
# An object that holds all the rows, under one of those names or by column.
HOLDS_ROWS = re.compile(rf'"({"|".join(WRAPPERS)})"\s*:\s*\[|\A\s*\{{\s*"[^"]*"\s*:\s*(\{{\s*"\d+"|\[\s*")')
MAX_OBJECT_CHARACTERS = 128 * 2**20  # it is read whole
MAX_OBJECT_VALUES = 2**24  # each takes up to a hundred bytes once it is parsed
LARGE_OBJECT = "{} is one JSON object of over {:,} {}, which is the limit. Save its rows as JSON Lines or one array."


def looks_like_json(head: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)*\{\s*["}]|\s*\[\s*(".*"\s*[,\]]|\]\s*$)', head))


def read_json(text: IO[str], head: str, origin: Origin) -> Rows:
    first, _, rest = head.strip().partition("\n")
    whole = not isinstance(_parse_line(first), BadRow)
    if first.startswith("["):
        by_line = whole and bool(rest)
    else:
        by_line = whole or not (first.rstrip().endswith(("{", "[", ",")) or not rest or rest[0] in ' \t"')
    origin.format = "JSON Lines" if by_line else "JSON"
    if not by_line and first.startswith("{") and HOLDS_ROWS.search(head):
        held = _one_object(text, origin)
        if held is not None:
            origin.unit = "row"
            return enumerate(map(checked, held), 1)
        text.seek(0)
    rows = _lines(text, origin) if by_line else _values(text, origin)
    start = list(islice(rows, 2))
    inner = _rows_within(start[0][1]) if len(start) == 1 else None
    if inner:
        origin.format, origin.unit = "JSON", "row"
        return enumerate(inner, 1)
    return chain(start, rows)


def _one_object(text: IO[str], origin: Origin) -> list[Any] | None:
    """Return the rows of a file that is one object, or None, so that the row-by-row reader says what is wrong."""
    content = text.read(MAX_OBJECT_CHARACTERS + 1).removeprefix("\ufeff")
    if content.count("{") + content.count("[") + content.count(",") > MAX_OBJECT_VALUES:
        raise Refusal(LARGE_OBJECT.format(origin.name, MAX_OBJECT_VALUES, "brackets and commas"))
    try:
        return _rows_within(DECODER.decode(content))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        if len(content) >= MAX_OBJECT_CHARACTERS:
            raise Refusal(LARGE_OBJECT.format(origin.name, MAX_OBJECT_CHARACTERS, "characters")) from None
        raise origin.refusal(error.lineno, _explained(error)) from None
    except (ValueError, RecursionError):
        return None


def _lines(text: IO[str], origin: Origin) -> Rows:
    for number, line in enumerate(bounded_lines(text, origin), 1):
        if line := line.strip():
            yield number, _parse_line(line)


def _parse_line(line: str) -> Any:
    try:
        value, end = DECODER.raw_decode(line)
    except (ValueError, RecursionError) as error:
        return _explained(error)
    if line[end:].strip(" ,"):
        return BadRow(f"it is not JSON: more follows the row, at column {end + 1}")
    return checked(value, line)


def _values(text: IO[str], origin: Origin) -> Rows:
    """Yield the items of one array, or values that follow one another."""
    buffer, at, line, state = "", 0, 1, "start"
    while True:
        gap = BETWEEN_ROWS.match(buffer, at)
        assert gap
        line, at = line + buffer.count("\n", at, gap.end()), gap.end()
        if at == len(buffer):
            buffer, at = text.read(BLOCK), 0
            if buffer:
                continue
            if state == "array":
                raise origin.refusal(line, "the JSON array has no closing ']', so the file may be cut short")
            return
        if buffer[at] == {"start": "[", "array": "]"}.get(state):
            at, state = at + 1, "array" if state == "start" else "start"
            continue
        try:
            value, end = DECODER.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            near_end = len(buffer) - 16
            cut = isinstance(error, json.JSONDecodeError) and ("Unterminated" in error.msg or error.pos > near_end)
            if cut and len(buffer) - at > MAX_ROW_CHARACTERS:
                raise origin.refusal(line, TOO_LARGE) from None
            if cut and (more := text.read(max(BLOCK, len(buffer) - at))):
                buffer, at = buffer[at:] + more, 0
                continue
            raise origin.refusal(line + buffer.count("\n", at, getattr(error, "pos", at)), _explained(error)) from None
        source = buffer[at:end]
        yield line, checked(value, source)
        line, at = line + source.count("\n"), end


def _explained(error: Exception) -> BadRow:
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        return BadRow(f"it is not JSON: {error.msg.removesuffix(' at')} at {repr(found) if found else 'its end'}")
    return BadRow(TOO_DEEP if isinstance(error, RecursionError) else "it holds a number with thousands of digits")


def _rows_within(value: Any) -> list[Any] | None:
    """Return the rows that one object wraps, as in `{"data": [...]}`, or holds by column, as pandas writes them."""
    if not isinstance(value, dict) or not value:
        return None
    columns = list(value.values())
    if all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in columns):
        return [{name: column.get(index) for name, column in value.items()} for index in columns[0]]
    names, data = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(data, list):  # pandas' `split`
        return [dict(zip(map(str, names), row, strict=False)) if isinstance(row, list) else row for row in data]
    for name in WRAPPERS:
        if isinstance(value.get(name), list) and "prompt" not in value:
            return list(value[name])
    texts = [column for column in columns if isinstance(column, list) and column and isinstance(column[0], str)]
    are_lists = texts and all(isinstance(column, list) and len(column) == len(texts[0]) for column in columns)
    if are_lists and not any(isinstance(column[0], dict) for column in columns):  # as `Dataset.to_dict` gives
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return None
