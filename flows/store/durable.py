"""Writes that a crash leaves either whole or absent."""

import json
import math
import os
import shutil
import threading
from pathlib import Path
from typing import Any

ASIDE = ".partial"


def write_file(path: Path, content: bytes | str) -> None:
    aside = path.with_name(path.name + ASIDE)
    make_folder(path.parent)
    try:
        with open(aside, "wb") as stream:
            stream.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            stream.flush()
            os.fsync(stream.fileno())
        rename(aside, path)
    except OSError as error:
        aside.unlink(missing_ok=True)
        error.filename = error.filename or str(path)
        raise


def write_json(path: Path, value: Any) -> None:
    write_file(path, json.dumps(finite(value), indent=1) + "\n")


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)
    sync(target.parent)


def remove_folder(folder: Path) -> None:
    """Renames it first, so that half of it is never mistaken for the whole."""
    if folder.exists():
        doomed = folder.with_name(f"{folder.name}.removed{ASIDE}")
        shutil.rmtree(doomed, ignore_errors=True)
        os.replace(folder, doomed)
        shutil.rmtree(doomed, ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def finite(value: Any) -> Any:
    """JSON has no NaN, so what is not a finite number becomes null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class JsonLines:
    """A log that is only appended to. A line that a crash tore does not count, and is overwritten."""

    def __init__(self, path: Path, durable: bool = True) -> None:
        self.path, self._durable = path, durable
        self._lock = threading.Lock()

    def read(self) -> list[dict[str, Any]]:
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        return [json.loads(line) for line in lines if line.strip()]

    def append(self, record: dict[str, Any]) -> None:
        line = json.dumps(finite(record)).encode() + b"\n"
        with self._lock, open(self.path, "a+b") as stream:
            size = stream.seek(0, os.SEEK_END)
            if size and os.pread(stream.fileno(), 1, size - 1) != b"\n":
                stream.truncate(self.path.read_bytes().rfind(b"\n") + 1)
            stream.write(line)
            stream.flush()
            if self._durable:
                os.fsync(stream.fileno())
