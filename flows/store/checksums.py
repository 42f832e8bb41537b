"""This module writes JSON files that carry their own checksum, and takes checksums of other files."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from flows.store import durable
from stages.worker.record_format import digest

KEY = "checksum"


class Damaged(ValueError):
    """`Damaged` says how a file is not as it was written, without naming the file."""


def write_json(path: Path, content: dict[str, Any]) -> None:
    as_read = json.loads(json.dumps(content))
    durable.write_file(path, json.dumps({**as_read, KEY: _checksum(as_read)}, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Return the content with its checksum, which is verified if there is one."""
    content = parse_json(path)
    verify(content)
    return content


def parse_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise Damaged(f"it cannot be read ({error.strerror})") from error
    except (ValueError, RecursionError) as error:
        raise Damaged("it is not JSON") from error
    if not isinstance(content, dict):
        raise Damaged("it does not hold a mapping")
    return content


def verify(content: dict[str, Any]) -> None:
    if KEY in content and content[KEY] != _checksum(content):
        raise Damaged("it does not match its checksum")


def digests(folder: Path, names: Iterable[str]) -> dict[str, str | None]:
    names = list(names)
    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(digest, (folder / name for name in names)), strict=True))


def _checksum(content: dict[str, Any]) -> str:
    rest = {key: value for key, value in content.items() if key != KEY}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()
