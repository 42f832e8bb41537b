"""This module reads rows from Arrow's record batches, and first refuses a file that expands enormously."""

import json
import mmap
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from conf.errors import Refusal
from stages.data.rows import MAX_ROW_BYTES, MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Origin, Rows, checked

MAX_RATIO, ALWAYS_READ = 200, 64 * 2**20  # text packs to a third or a tenth
BATCH_BYTES = 4 * 2**20
VALUE_BYTES = 16  # what any value costs, also one that takes no room in the file
COMPRESSED_BUFFER = re.compile(rb"\x00\x00(?=\x28\xb5\x2f\xfd|\x04\x22\x4d\x18)")  # its length ends, zstd or LZ4 begins
JSON_TYPE = "arrow.json"  # `datasets` calls it Json
NOT_IN_JSON = ("binary", "time", "date", "decimal", "duration", "map", "extension")


def check_packed(file: Path, unpack: Callable[..., IO[bytes]], origin: Origin) -> None:
    with file.open("rb") as stored, unpack(stored, "rb") as content:
        size = 0
        while block := content.read(2**22):
            size += len(block)
            _check(size, stored.tell(), origin)


def check_parquet(content: IO[bytes], stored_bytes: int, origin: Origin) -> None:
    """Check the footer's sizes, and then the text while it is still in dictionaries, where repeats take no room."""
    import pyarrow.parquet

    footer = pyarrow.parquet.read_metadata(content)
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
    expanded = sum(chunk.total_uncompressed_size + VALUE_BYTES * chunk.num_values for chunk in chunks)
    _check(expanded, stored_bytes, origin)
    first_row = 1
    for group in groups:  # pyarrow would hold several copies of such a row before it could be looked at
        if group.total_byte_size > max(group.num_rows, 1) * MAX_ROW_BYTES:
            last_row = first_row + group.num_rows - 1
            rows = f"one of rows {first_row} to {last_row}" if group.num_rows > 1 else f"row {first_row}"
            raise Refusal(f"{origin.name}, {rows}: {TOO_LARGE}.")
        first_row += group.num_rows
    texts = list({chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"})
    reader = pyarrow.parquet.ParquetFile(content, read_dictionary=texts, buffer_size=2**20, pre_buffer=False)
    at_once = rows_at_once(footer)
    for number in range(footer.num_row_groups):  # one at a time, since each has dictionaries of its own
        for path in texts:
            batches = reader.iter_batches(at_once, row_groups=[number], columns=[path], use_threads=False)
            check_batches(_until_plain(batches), stored_bytes, origin)


def _until_plain(batches: Iterable[Any]) -> Iterator[Any]:
    """Yield a column's batches until its dictionary grows.

    The writer has then gone over to plain values, which the footer counts. pyarrow would gather them all in memory.
    """
    lengths = set()
    for batch in batches:
        yield batch
        lengths.add(_dictionary_length(batch.column(0)))
        if len(lengths) > 1:
            return


def _dictionary_length(array: Any) -> int:
    from pyarrow import types

    if types.is_dictionary(array.type):
        return len(array.dictionary)
    if types.is_struct(array.type):
        return sum(map(_dictionary_length, array.flatten()))
    return _dictionary_length(array.values) if types.is_nested(array.type) else 0


def rows_at_once(footer: Any) -> int:
    """Return how many rows of a Parquet file to read together, so that those with images take little memory."""
    groups = map(footer.row_group, range(footer.num_row_groups))
    row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    return min(max(BATCH_BYTES // max(row_bytes, 1), 1), 1024)


def check_arrow(file: Path, origin: Origin) -> None:
    """Add up the lengths that the compressed buffers declare, which pyarrow would allocate without asking."""
    with file.open("rb") as stored, mmap.mmap(stored.fileno(), 0, access=mmap.ACCESS_READ) as content:
        starts = [found.end() for found in COMPRESSED_BUFFER.finditer(content) if found.end() % 8 == 0]
        _check(sum(int.from_bytes(content[at - 8 : at], "little") for at in starts), len(content), origin)


def check_batches(batches: Any, stored_bytes: int, origin: Origin) -> None:
    size = 0
    for batch in batches:
        size += sum(map(expanded_bytes, batch.columns))
        _check(size, stored_bytes, origin)


def expanded_bytes(array: Any) -> int:
    """Return about how much an Arrow array takes as Python values."""
    import pyarrow.compute
    from pyarrow import types

    kind = array.type
    if types.is_struct(kind):
        return sum(map(expanded_bytes, array.flatten()))
    if types.is_map(kind):
        return expanded_bytes(array.values)
    if types.is_nested(kind) and hasattr(array, "flatten"):
        return VALUE_BYTES * len(array) + expanded_bytes(array.flatten())
    if types.is_dictionary(kind) and not types.is_primitive(kind.value_type):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return VALUE_BYTES * len(array) + int(pyarrow.compute.sum(lengths).as_py() or 0)
    return int(VALUE_BYTES * len(array) + array.nbytes)


def _check(expanded: int, stored: int, origin: Origin) -> None:
    if expanded > max(ALWAYS_READ, MAX_RATIO * stored):
        raise Refusal(
            f"{origin.name} expands to over {MAX_RATIO} times its size, which is the limit beyond "
            f"{ALWAYS_READ // 2**20} MiB. If that is meant, save it as plain JSON Lines."
        )


class JsonObject(dict[str, Any]):
    """A `JsonObject` was stored as JSON text. Unlike a struct's, its nulls were written by the user."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # it is a plain dict once the example is stored


class Binary(str):
    """A `Binary` is the text of a binary value. It keeps the bytes, which may be an image's."""

    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str.__str__(self),)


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
        rows = _as_json(rows)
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


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        text = Binary(value, errors="replace")
        text.content = value
        return text
    return value if value is None or isinstance(value, str | int | float) else str(value)
