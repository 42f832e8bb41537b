"""These functions read one file of `samples/`, and parse as little of it as a question needs."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from flows.health.samples import SHOWN_BY_A_SAMPLE
from flows.report.sample_rows import Sample
from flows.store.samples import LINE_ENDS
from flows.view.reading import while_unchanged

FILES_CACHED = 50_000
INDEXED = pa.schema({"score": pa.float64(), "finish_reason": pa.string()})
SEARCHED = ("prompt", "response", "rollout_messages", "rollout_error", "row", "extras")


class Index(NamedTuple):
    """An `Index` has an entry for each line of a file."""

    scores: np.ndarray  # NaN where there is none
    finish_reasons: np.ndarray
    is_whole: np.ndarray


def sample_at(file: Path, row: int) -> Sample | None:
    lines = _lines(file)
    return _parsed(lines[row]) if 0 <= row < len(lines) else None


def samples_in(file: Path) -> dict[int, Sample]:
    """Return the samples that can be read, by their line."""
    return {row: sample for row, line in enumerate(_lines(file)) if (sample := _parsed(line))}


@while_unchanged(FILES_CACHED)
def index_of(file: Path) -> Index:
    content = _content(file)
    with suppress(pa.ArrowInvalid):  # Arrow is several times as fast as `json`, but one bad line fails the file
        table = pyarrow.json.read_json(
            pa.BufferReader(content),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
            pyarrow.json.ParseOptions(INDEXED, unexpected_field_behavior="ignore"),
        )
        if len(table) == content.count(b"\n"):
            # `to_numpy` would import pandas.
            scores, reasons = (table[name].to_pylist() for name in INDEXED.names)
            return Index(np.array(scores, float), np.array(reasons, object), np.ones(len(table), bool))
    samples = [_parsed(line) or {} for line in _lines(file)]
    scores, reasons = ([sample.get(name) for sample in samples] for name in INDEXED.names)
    return Index(np.array(scores, float), np.array(reasons, object), np.array(list(map(bool, samples)), bool))


@while_unchanged(FILES_CACHED)
def rows_with_text(file: Path, text: str) -> frozenset[int]:
    """Return the lines whose texts hold `text`, in whatever case."""
    wanted = text.lower()
    as_stored = json.dumps(wanted, ensure_ascii=False)[1:-1].translate(LINE_ENDS)
    content = _content(file)
    # Lowering bytes is far quicker, and is enough to find a text that is ASCII.
    lowered = content.lower() if wanted.isascii() else content.decode(errors="replace").lower().encode()
    needle = as_stored.encode(errors="backslashreplace")
    if needle not in lowered:
        return frozenset()
    lines = content.split(b"\n")
    candidates = {row: _parsed(lines[row]) or {} for row, line in enumerate(lowered.split(b"\n")) if needle in line}
    return frozenset(row for row, sample in candidates.items() if any(wanted in one.lower() for one in texts(sample)))


@while_unchanged(FILES_CACHED)
def rows_with_sign(file: Path, sign: str) -> frozenset[int]:
    return frozenset(row for row, sample in samples_in(file).items() if SHOWN_BY_A_SAMPLE[sign](sample))


def texts(sample: Sample) -> Iterator[str]:
    """Yield the texts of a sample that a search looks in."""
    for name in SEARCHED:
        yield from _strings(sample.get(name))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([inner for name, inner in value.items() if name != "role"])
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner)


@while_unchanged(16)
def _lines(file: Path) -> list[bytes]:
    return _content(file).splitlines()


def _content(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:  # a rollback has just moved it
        return b""


def _parsed(line: bytes) -> Sample | None:
    try:
        sample = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return sample if isinstance(sample, dict) else None
