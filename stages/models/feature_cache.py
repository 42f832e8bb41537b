"""A `FeatureCache` keeps a frozen tower's outputs in the run directory, for all the engines on all nodes.

Anything in it can be computed again. So a file that is missing or damaged is a miss, and a full disk is no error.
"""

import os
import secrets
import zlib
from contextlib import suppress
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

CHECKSUM_BYTES = 4
TRIMS = 32  # a process trims the folder each time that it has written the limit over this


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(CHECKSUM_BYTES, "big")


class FeatureCache:
    def __init__(self, folder: Path, limit_gb: float) -> None:
        self._folder, self._limit = folder, int(limit_gb * 2**30)
        self._until_trim = 0

    def read(self, name: str) -> dict[str, Tensor] | None:
        file = self._folder / name
        try:
            with open(file, "rb") as stream:
                checksum, content = stream.read(CHECKSUM_BYTES), stream.read()
            os.utime(file)
        except OSError:
            return None
        return load(content) if _checksum(content) == checksum else None

    def write(self, name: str, tensors: dict[str, Tensor]) -> None:
        if not self._limit:
            return
        content, temporary = save(tensors), self._folder / f"{name}.{secrets.token_hex(8)}.partial"
        try:
            self._folder.mkdir(exist_ok=True)
            with open(temporary, "xb") as stream:
                stream.writelines([_checksum(content), content])
            temporary.replace(self._folder / name)
            self._until_trim -= len(content)
            if self._until_trim < 0:
                self._trim()
        except OSError:
            with suppress(OSError):
                temporary.unlink()

    def _trim(self) -> None:
        """Remove the files that have been unused the longest, down to the limit."""
        self._until_trim, files = self._limit // TRIMS, []
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):  # another process trims too
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        held = 0
        for _, size, path in sorted(files, reverse=True):
            held += size
            if held > self._limit:
                Path(path).unlink(missing_ok=True)
