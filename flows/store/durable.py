"""A crash leaves these writes either whole or absent."""

import json
import math
import os
import re
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from conf.errors import Refusal

TEMPORARY = ".partial"
BUFFER_BYTES = 1 << 20


def temporary_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.rota{TEMPORARY}")


def write_file(path: Path, content: bytes | str) -> None:
    write_parts(path, [content.encode(errors="backslashreplace") if isinstance(content, str) else content])


def write_parts(path: Path, parts: Iterable[bytes | memoryview], final: Callable[[], Path] | None = None) -> None:
    """Write a file. `final` gives its path in place of `path`, where that depends on what has been written."""
    temporary = temporary_of(path)
    make_folder(path.parent)
    try:
        with open(temporary, "wb", BUFFER_BYTES) as stream:
            stream.writelines(parts)
            stream.flush()
            os.fsync(stream.fileno())
        rename(temporary, final() if final else path)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        error.filename = error.filename or str(path)
        raise


def pieces_of(file: Path) -> Iterator[bytes]:
    with open(file, "rb") as stream:
        yield from iter(partial(stream.read, BUFFER_BYTES), b"")


def link_or_copy(source: Path, target: Path) -> None:
    make_folder(target.parent)
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        write_parts(target, pieces_of(source))
    sync(target.parent)


def write_json(path: Path, value: Any) -> None:
    write_file(path, json.dumps(finite(value), indent=1) + "\n")


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def nearest_folder(path: Path) -> Path:
    path = path.absolute()
    return next(place for place in (path, *path.parents) if os.path.isdir(place))


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)
    sync(target.parent)


def move_into(source: Path, target: Path, last: Collection[str]) -> None:
    """Rename `source`, unless a user's files lie in `target`. Then move its entries, with those in `last` last."""
    if not target.is_symlink():
        remove_if_empty(target)
    if not target.exists():
        return rename(source, target)
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name in last):
        if entry.is_dir():
            move_into(entry, target / entry.name, last)
        else:
            shutil.move(entry, target / entry.name)  # a link may lead to another disk
            sync(target)
    source.rmdir()


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def named(folder: Path, pattern: re.Pattern[str]) -> list[tuple[Path, re.Match[str]]]:
    """Return the entries whose whole name fits `pattern`. Whatever else lies in the folder is someone else's."""
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [(folder / name, match) for name in names if (match := pattern.fullmatch(name))]


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def finite(value: Any) -> Any:
    """Replace each number that is not finite by None, since JSON has no NaN."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class JsonLines:
    """`JsonLines` is a log that is only appended to. A line that a crash tore does not count, and is overwritten."""

    def __init__(self, path: Path, durable: bool = True) -> None:
        self.path, self._durable = path, durable
        self._lock = threading.Lock()

    def read(self) -> list[dict[str, Any]]:
        records, is_whole = self.salvage()
        if not is_whole:
            raise Refusal(f"'{self.path}' cannot be read: it is damaged.")
        return records

    def salvage(self) -> tuple[list[dict[str, Any]], bool]:
        """Return the lines that can be read, and whether those are all."""
        *lines, torn = self.path.read_bytes().split(b"\n") if self.path.is_file() else [b""]
        records = [parsed_line(line) for line in lines if line.strip()]
        return [record for record in records if record], all(records) and b"\0" not in torn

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


def parsed_line(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
