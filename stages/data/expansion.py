"""This module refuses a small file that expands to an enormous one, before its rows are read."""

import mmap
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from conf.errors import Refusal
from stages.data.rows import MAX_ROW_BYTES, TOO_LARGE, Origin

MAX_RATIO, ALWAYS_READ = 200, 64 * 2**20  # text packs to a third or a tenth
VALUE_BYTES = 16  # what any value costs, also one that takes no room in the file
COMPRESSED_BUFFER = re.compile(rb"\x00\x00(?=\x28\xb5\x2f\xfd|\x04\x22\x4d\x18)")  # its length ends, zstd or LZ4 begins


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
    texts = {chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"}
    reader = pyarrow.parquet.ParquetFile(content, read_dictionary=list(texts), buffer_size=2**20, pre_buffer=False)
    for number in range(footer.num_row_groups):  # one at a time, since each has dictionaries of its own
        for name in dict.fromkeys(path.partition(".")[0] for path in texts):
            check_batches(reader.iter_batches(row_groups=[number], columns=[name]), stored_bytes, origin)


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
