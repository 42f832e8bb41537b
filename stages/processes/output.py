"""What users' code prints goes through a pipe to the process that started it, which keeps only so much of it."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread

LARGEST_LOG = 4 * 2**20  # bytes
LAST_WORDS_S = 2.0


class Output:
    """Children write to `descriptor`, and a thread hands what they write to `keep`."""

    def __init__(self, keep: Callable[[bytes], None]) -> None:
        reading, writing = os.pipe()
        self._writing = open(writing, "wb")  # noqa: SIM115
        self.descriptor = writing
        self._thread = Thread(target=_copy, args=(reading, keep), name="output", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._writing.close()
        self._thread.join(LAST_WORDS_S)


def append_to_log(file: Path, text: bytes) -> None:
    """Append `text`. A full log first becomes `NAME.1`, in the place of the one before it."""
    if file.exists() and file.stat().st_size + len(text) > LARGEST_LOG:
        file.replace(f"{file}.1")
    with open(file, "ab") as log:
        log.write(text)


class CappedStderr:
    """This writer passes the first `LARGEST_LOG` bytes on to standard error, and then says that it drops the rest."""

    def __init__(self, source: str) -> None:
        self._source, self._left = source, LARGEST_LOG

    def write(self, text: bytes) -> None:
        if self._left <= 0:
            return
        self._left -= len(text)
        if self._left <= 0:
            text += f"\n[{self._source} has printed {LARGEST_LOG >> 20} MiB. The rest is dropped.]\n".encode()
        os.write(2, text)


def _copy(descriptor: int, keep: Callable[[bytes], None]) -> None:
    with open(descriptor, "rb", buffering=0) as pipe:
        while text := pipe.read(2**16):
            with suppress(OSError):  # if nobody read on, users' code would block as it prints
                keep(text)
