"""Token columns that stay in the journal's files. Whoever needs a row reads it there, so the driver holds none."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from stages.batch import LazyRagged, Ragged


@dataclass(frozen=True, eq=False)
class StoredRows:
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


def stored_rows(tokens: Ragged, file: Path, offset: int) -> LazyRagged:
    """Return `tokens` as a lazy column, whose values `file` holds from the byte `offset` on."""
    empty = tokens.empty.copy()
    bounds = offset + np.append(0, tokens.ends) * empty.itemsize * math.prod(empty.shape[1:])
    checksums = np.array([xxh3_64_intdigest(row.data) for row in tokens], np.uint64)
    return LazyRagged.of(StoredRows(file.absolute(), bounds, checksums, empty), tokens.lengths, empty)
