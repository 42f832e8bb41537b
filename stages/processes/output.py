"""These writers keep only so much of what a process prints."""

import os
from contextlib import suppress
from pathlib import Path

LARGEST_LOG = 4 * 2**20  # bytes


def append_to_log(file: Path, text: bytes) -> None:
    with open(file, "ab") as log:
        if log.tell() + len(text) > LARGEST_LOG:
            rotate_log(file, LARGEST_LOG)
        log.write(text)


def rotate_log(file: Path, kept_bytes: int) -> None:
    """Move the log's last `kept_bytes` to `NAME.1`. The file is emptied in place, since others may have it open."""
    with suppress(OSError), open(file, "rb+") as log:
        log.seek(max(file.stat().st_size - kept_bytes, 0))
        Path(f"{file}.1").write_bytes(log.read())
        log.truncate(0)


class CappedStderr:
    """`CappedStderr` passes the first `LARGEST_LOG` bytes on to standard error, and says that it drops the rest."""

    def __init__(self, source: str) -> None:
        self._source, self._left = source, LARGEST_LOG

    def write(self, text: bytes) -> None:
        if self._left <= 0:
            return
        self._left -= len(text)
        if self._left <= 0:
            text += f"\n[{self._source} has printed {LARGEST_LOG >> 20} MiB. The rest is dropped.]\n".encode()
        os.write(2, text)
