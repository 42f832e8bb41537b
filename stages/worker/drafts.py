"""A rank writes a chunk's large record itself, so that its tokens never pass through the driver.

It writes under a name that no one reads. Only the driver renames it into the journal, so a rank that was given up for
lost can add nothing there.
"""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.ops.call import Outcome
from stages.worker.record_format import checksum, decode_parts, encode_parts


@dataclass(frozen=True, eq=False)
class Chunk:
    rows: np.ndarray  # the chunk's row numbers in the episode's batch
    stem: Path  # the path of its record, without checksum and suffix

    def file(self, checksum: str) -> Path:
        return Path(f"{self.stem}.{checksum}.safetensors")


@dataclass(frozen=True)
class Draft:
    temporary: Path  # the complete record, already on disk
    file: Path  # the name that it is to have
    outcome: Outcome  # decoded from the record. Its large columns refer to `file`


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
