"""This module reads rows from the Arrow record batches that Parquet files, Arrow files and hub data sets give."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from stages.data.expansion import expanded_bytes
from stages.data.rows import MAX_ROW_BYTES, MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Origin, Rows, checked

JSON_TYPE = "arrow.json"  # `datasets` calls it Json
NOT_IN_JSON = ("binary", "time", "date", "decimal", "duration", "map", "extension")


class JsonObject(dict[str, Any]):
    """A `JsonObject` was stored as JSON text. Unlike a struct's, its nulls were written by the user."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # it is a plain dict once the example is stored


def arrow_rows(batches: Iterable[Any], origin: Origin) -> Rows:
    """Return the numbered rows. A value that JSON has no type for, such as a date or a decimal, becomes text."""
    origin.unit = "row"
    return enumerate((row for batch in batches for row in _rows_of(batch)), 1)


def _rows_of(batch: Any) -> Iterator[Any]:
    size = sum(map(expanded_bytes, batch.columns))
    is_large = size > MAX_ROW_CHARACTERS
    if is_large and len(batch) > 1:
        for half in (batch.slice(0, len(batch) // 2), batch.slice(len(batch) // 2)):
            yield from _rows_of(half)
        return
    if size > MAX_ROW_BYTES:
        yield BadRow(TOO_LARGE)
        return
    rows, types = batch.to_pylist(), " ".join(str(kind) for kind in batch.schema.types)
    if any(kind in types for kind in NOT_IN_JSON):
        rows = json.loads(json.dumps(rows, default=_as_text))
    for row in map(checked, rows) if is_large else rows:
        yield _with_json_parsed(row, batch.schema) if JSON_TYPE in types and isinstance(row, dict) else row


def _with_json_parsed(row: dict[str, Any], schema: Any) -> Any:
    try:
        return checked({field.name: _parsed(row[field.name], field.type) for field in schema})
    except (ValueError, RecursionError):
        return BadRow("a value of the type Json is not JSON")


def _parsed(value: Any, kind: Any) -> Any:
    if value is None or JSON_TYPE not in str(kind):
        return value
    if isinstance(value, dict):
        return {field.name: _parsed(value[field.name], field.type) for field in kind}
    if isinstance(value, list):
        return [_parsed(item, kind.value_type) for item in value] if hasattr(kind, "value_type") else value
    return json.loads(value, object_hook=JsonObject)


def _as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
