"""`scores/` also holds an index of each file in `samples/`, so that the viewer filters samples without parsing them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from flows.store import durable

SignsOf = Callable[[dict[str, Any]], list[str]]


class SampleIndex(NamedTuple):
    """A `SampleIndex` has an entry in each list for each line of the file."""

    size: int  # of the file, in bytes
    scores: list[float | None]
    finish_reasons: list[str | None]
    signs: list[list[str]] | None  # None if they have not been looked for
    tasks: list[str | None] | None = None  # None if the run has none


def index_file(run_path: Path, phase: str, episode: int) -> Path:
    return run_path / "scores" / f"{phase}-{episode:06d}.index.json"


def index_of(samples: list[dict[str, Any]], size: int, signs_of: SignsOf | None) -> SampleIndex:
    scores, reasons, tasks = ([sample.get(name) for sample in samples] for name in ("score", "finish_reason", "task"))
    signs = list(map(signs_of, samples)) if signs_of else None
    return SampleIndex(size, scores, reasons, signs, tasks if any(tasks) else None)


def write_index(file: Path, index: SampleIndex) -> None:
    """Write the index without waiting for the disk, since the samples stand in for one that a crash has torn."""
    durable.make_folder(file.parent)
    file.write_text(json.dumps(durable.finite(index), separators=(",", ":")))


def read_index(file: Path, size: int) -> SampleIndex | None:
    """Return the index, or None if it is missing, is damaged, or is not of a file of `size` bytes."""
    try:
        index = SampleIndex(*json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return index if index.size == size else None
