"""A `RecordStream` gives a record's bytes piece by piece, so that its token columns are never in memory as a whole."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from stages.batch import Batch, Column, Ragged
from stages.ops.call import Outcome
from stages.worker import record_format
from stages.worker.record_format import arrays_of, as_bytes, is_large, json_content, lay_out, row_checksum

Piece = bytes | memoryview


@dataclass(frozen=True)
class _Streamed:
    """A `_Streamed` stands for an array whose bytes `pieces` gives."""

    dtype: np.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[Piece]]


class RecordStream:
    """The pieces of a `RecordStream` join to what `encode` returns. Each of `nested` is a column of whole records."""

    size: int  # in bytes

    def __init__(
        self, rows: np.ndarray, outcome: Outcome, nested: Mapping[str, Sequence["RecordStream"]] | None = None
    ) -> None:
        columns = outcome.batch.columns
        self._tokens = {name: one for name, one in columns.items() if isinstance(one, Ragged) and is_large(one)}
        self._texts = {name: one for name, one in columns.items() if _is_text(one)}
        self._checksums: dict[str, list[int]] = {}
        hollow = {name: Ragged(one.empty, np.zeros(len(one))) for name, one in self._tokens.items()}
        rest = outcome.batch.with_columns(**hollow, **dict.fromkeys(self._texts, ("",) * len(outcome.batch)))
        self._rest = rows, replace(outcome, batch=rest)

        arrays: dict[str, np.ndarray | _Streamed] = dict(arrays_of(*self._rest))
        for name, tokens in self._tokens.items():
            shape, dtype = (int(tokens.lengths.sum()), *tokens.empty.shape[1:]), arrays[f"values/{name}"].dtype
            arrays[f"values/{name}"] = _Streamed(dtype, shape, partial(self._rows, name, dtype))
            arrays[f"lengths/{name}"] = tokens.lengths
        for name, records in (nested or {}).items():
            arrays[f"lengths/{name}"] = sizes = np.array([record.size for record in records], np.int64)
            arrays[f"values/{name}"] = _bytes(int(sizes.sum()), partial(chain.from_iterable, records))
        # The header needs the JSON's size. Encoding it twice is cheaper than holding all the responses once more.
        text = partial(json.JSONEncoder(default=record_format.plain).iterencode, json_content(outcome))
        arrays["json"] = _bytes(sum(map(len, text())), lambda: map(str.encode, text()))
        self._header, self.offsets, self.size = lay_out(arrays)
        self._arrays = [arrays[name] for name in self.offsets]

    def __iter__(self) -> Iterator[Piece]:
        yield self._header
        for array in self._arrays:
            yield from array.pieces() if isinstance(array, _Streamed) else [as_bytes(array)]

    def stored_batch(self, file: Path, offset: int) -> Batch:
        """Return the batch that `decode` would, once all pieces have been written to `file` from `offset` on."""
        tokens = {
            name: record_format.stored_rows(one, file, offset + self.offsets[f"values/{name}"], self._checksums[name])
            for name, one in self._tokens.items()
        }
        rest = record_format.decode(record_format.encode(*self._rest))[1].batch
        return rest.with_columns(**tokens, **self._texts)

    def _rows(self, name: str, dtype: np.dtype) -> Iterator[Piece]:
        checksums = []
        for row in self._tokens[name]:
            stored = np.ascontiguousarray(row, dtype)
            checksums.append(row_checksum(stored))
            yield as_bytes(stored)
        self._checksums[name] = checksums


def _bytes(size: int, pieces: Callable[[], Iterable[Piece]]) -> _Streamed:
    return _Streamed(np.dtype(np.uint8), (size,), pieces)


def _is_text(column: Column) -> bool:
    return isinstance(column, tuple) and all(type(value) is str for value in column)
