"""A record holds a stage's outcome in the safetensors format. Its large token columns are read from the file on use.

Rota lays the file out itself: it must know where each row lies, and the library would copy every column twice.
"""

import hashlib
import json
import math
import os
import pickle
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from xxhash import xxh3_64_intdigest

from stages.batch import Batch, LazyRagged, Ragged
from stages.ops.call import Outcome

FORMAT_VERSION = 1
SIZE_BYTES = 8  # at the start of the file: the length of its header
CHECKSUM_DIGITS = 16
LAZY_FROM_BYTES = 1 << 16  # a record's token column of this size stays in its file
BLOCK_ROWS = 64  # of one `StoredRows`, so that a chunk of a large record is sent without the places of all its rows
DTYPES = {"BOOL": np.dtype(bool), "C64": np.dtype("<c8")} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (2, 4, 8)}.items()
    for size in sizes
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Array(Protocol):
    """An `Array` is what a record's header needs to know of an array."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


def is_large(tokens: Ragged) -> bool:
    return int(tokens.lengths.sum()) * _value_bytes(tokens) >= LAZY_FROM_BYTES


def has_large_column(outcome: Outcome) -> bool:
    return any(isinstance(column, Ragged) and is_large(column) for column in outcome.batch.columns.values())


def checksum(parts: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:CHECKSUM_DIGITS]


def digest(file: Path) -> str | None:
    """Return a file's SHA-256, as manifests hold it, or None if there is no such file."""
    if not file.is_file():
        return None
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def encode(rows: np.ndarray, outcome: Outcome) -> bytes:
    return b"".join(encode_parts(rows, outcome))


def encode_parts(rows: np.ndarray, outcome: Outcome) -> list[memoryview]:
    """Return the header, and then each array's own memory."""
    arrays = dict(arrays_of(rows, outcome))
    header, offsets, _ = lay_out(arrays)
    return [memoryview(header), *(as_bytes(arrays[name]) for name in offsets)]


def lay_out(arrays: Mapping[str, Array]) -> tuple[bytes, dict[str, int], int]:
    """Return a record's header, each array's first byte, and its size. Wide dtypes come first, so all stay aligned."""
    entries: dict[str, Any] = {}
    end = 0
    for name, array in sorted(arrays.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):
        start, end = end, end + array.dtype.itemsize * math.prod(array.shape)
        entries[name] = {"dtype": DTYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % SIZE_BYTES)
    header = len(header).to_bytes(SIZE_BYTES, "little") + header
    return header, {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}, len(header) + end


def as_bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def decode(content: bytes | memoryview, file: Path | None = None, offset: int = 0) -> tuple[np.ndarray, Outcome]:
    """Return a record's rows and outcome. If `file` holds `content` at `offset`, large token columns stay there."""
    start = SIZE_BYTES + int.from_bytes(content[:SIZE_BYTES], "little")
    header, data = memoryview(content)[:start], memoryview(content)[start:]
    parts = [data[slice(*entry["data_offsets"])] for entry in _entries(header).values()]
    return decode_parts([header, *parts], file, offset)


def decode_nested(content: bytes, file: Path, column: str) -> tuple[list[Batch], dict[str, Any]]:
    """Return the batches of the records that are the rows of `column` in `file`, and the outer record's state."""
    start = SIZE_BYTES + int.from_bytes(content[:SIZE_BYTES], "little")
    entries, data = _entries(memoryview(content)[:start]), memoryview(content)[start:]
    sizes, rest = (data[slice(*entries[key]["data_offsets"])] for key in (f"lengths/{column}", "json"))
    bounds = accumulate(np.frombuffer(sizes, "<i8").tolist(), initial=entries[f"values/{column}"]["data_offsets"][0])
    batches = [decode(data[first:end], file, start + first)[1].batch for first, end in pairwise(bounds)]
    return batches, json.loads(bytes(rest))["state"]


def decode_parts(parts: Sequence[memoryview], file: Path | None, offset: int = 0) -> tuple[np.ndarray, Outcome]:
    header, *data = parts
    entries = _entries(header)
    arrays = {
        key: np.frombuffer(part, DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for (key, entry), part in zip(entries.items(), data, strict=True)
    }
    rest = json.loads(str(arrays["json"].data, "utf-8"))
    columns: dict[str, Any] = {name: tuple(values) for name, values in rest["columns"].items()}
    for key, array in arrays.items():  # what stays in memory is copied, or it would keep all the parts there
        kind, _, name = key.partition("/")
        if kind == "array":
            columns[name] = array.copy()
        elif kind == "values":
            tokens = Ragged(array, arrays[f"lengths/{name}"].copy())
            if file and is_large(tokens):
                first_byte = offset + len(header) + entries[key]["data_offsets"][0]
                columns[name] = stored_rows(tokens, file, first_byte, map(row_checksum, tokens))
            else:
                columns[name] = tokens.like(array.copy())
    metrics = {name: (total, count) for name, (total, count) in rest["metrics"].items()}
    return arrays["rows"].copy(), Outcome(Batch(columns), metrics, rest["warnings"], rest["state"])


@dataclass(frozen=True, eq=False)
class StoredRows:
    """`StoredRows` reads a token column from a journal file, so that the driver need hold no tokens."""

    file: Path
    bounds: np.ndarray  # the byte at which each row begins, and the last one's end
    checksums: np.ndarray  # each row's own, since the file's own checksum needs the whole file
    empty: np.ndarray

    def read_rows(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        with open(self.file, "rb") as stream:
            for row in rows.tolist():
                start, stop = self.bounds[row : row + 2].tolist()
                stream.seek(start)
                content = stream.read(stop - start)
                if xxh3_64_intdigest(content) != int(self.checksums[row]):
                    raise OSError(f"The journal record {self.file} is damaged. A resume computes its rows again.")
                yield np.frombuffer(content, self.empty.dtype).reshape(-1, *self.empty.shape[1:])


def stored_rows(tokens: Ragged, file: Path, offset: int, checksums: Iterable[int]) -> LazyRagged:
    """Return `tokens` as a lazy column, whose values `file` holds from the byte `offset` on."""
    empty, file, sums = tokens.empty.copy(), file.absolute(), np.fromiter(checksums, np.uint64)
    bounds = offset + np.append(0, tokens.ends) * _value_bytes(tokens)
    blocks = [
        StoredRows(file, bounds[first : first + BLOCK_ROWS + 1], sums[first : first + BLOCK_ROWS], empty)
        for first in range(0, len(tokens), BLOCK_ROWS)
    ]
    sources = [blocks[row // BLOCK_ROWS] for row in range(len(tokens))]
    return LazyRagged(sources, np.arange(len(tokens)) % BLOCK_ROWS, tokens.lengths, empty)


def row_checksum(row: np.ndarray) -> int:
    return xxh3_64_intdigest(row.data)


def _value_bytes(tokens: Ragged) -> int:
    return tokens.empty.itemsize * math.prod(tokens.empty.shape[1:])


@dataclass(frozen=True, eq=False)
class Chunk:
    rows: np.ndarray  # the chunk's row numbers in the episode's batch
    stem: Path  # the path of its record, without checksum and suffix

    def file(self, checksum: str) -> Path:
        return Path(f"{self.stem}.{checksum}.safetensors")


@dataclass(frozen=True)
class Draft:
    """A `Draft` is a large record that a rank has written itself, so that its tokens never pass through the driver.

    Only the driver renames it into the journal, so a rank that was given up for lost can add nothing there.
    """

    temporary: Path  # the complete record, already on disk
    file: Path  # the name that it is to have
    outcome: Outcome  # decoded from the record. Its large columns refer to `file`

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel as plain bytes. Ray would lend the small arrays from its store, and so pin the responses there too."""
        return _unpickled_draft, (pickle.dumps((self.temporary, self.file, self.outcome)),)


def _unpickled_draft(fields: bytes) -> Draft:
    return Draft(*pickle.loads(fields))


def write_draft(chunk: Chunk, outcome: Outcome) -> Draft:
    parts = encode_parts(chunk.rows, outcome)
    file, temporary = chunk.file(checksum(parts)), Path(f"{chunk.file(secrets.token_hex(8))}.partial")
    try:
        with open(temporary, "xb") as stream:
            stream.writelines(parts)
            stream.flush()
            os.fsync(stream.fileno())
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    return Draft(temporary, file, decode_parts(parts, file)[1])


def _entries(header: memoryview) -> dict[str, Any]:
    return dict(json.loads(bytes(header[SIZE_BYTES:])))


def json_content(outcome: Outcome) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "columns": {name: column for name, column in outcome.batch.columns.items() if isinstance(column, tuple)},
        "metrics": outcome.metrics,
        "warnings": outcome.warnings,
        "state": outcome.state,
    }


def arrays_of(rows: np.ndarray, outcome: Outcome) -> Iterator[tuple[str, np.ndarray]]:
    arrays = {"rows": rows}
    for name, column in outcome.batch.columns.items():
        if isinstance(column, Ragged):
            arrays |= {f"values/{name}": column.values, f"lengths/{name}": column.lengths}
        elif isinstance(column, np.ndarray):
            arrays[f"array/{name}"] = column
    arrays["json"] = np.frombuffer(json.dumps(json_content(outcome), default=plain).encode(), np.uint8)
    for name, array in arrays.items():
        if (dtype := array.dtype.newbyteorder("<")) not in DTYPE_NAMES:
            raise TypeError(f"the column '{name.partition('/')[2]}' holds {array.dtype} values, which cannot be stored")
        yield name, np.ascontiguousarray(array, dtype)


def plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a stage may write numbers, arrays, token columns and JSON values, not a {type(value).__name__}")
