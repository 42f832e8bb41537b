"""These functions read one file of `samples/`, and parse as little of it as a question needs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flows.health.samples import SHOWN_BY_A_SAMPLE
from flows.report.sample_rows import Sample
from flows.store.durable import parsed_line
from flows.store.sample_index import SampleIndex, index_of, read_index
from flows.store.samples import LINE_ENDS
from flows.view.reading import stamp, while_unchanged
from stages.images.references import images_in, without_images

FILES_CACHED = 50_000
SEARCHED = ("prompt", "response", "rollout_messages", "rollout_error", "row", "extras")


def sample_at(file: Path, row: int) -> Sample | None:
    lines = _lines(file)
    return parsed_line(lines[row]) if 0 <= row < len(lines) else None


def samples_in(file: Path) -> dict[int, Sample]:
    """Return the samples that can be read, by their line."""
    return {row: sample for row, line in enumerate(_lines(file)) if (sample := parsed_line(line))}


@while_unchanged(FILES_CACHED)
def indexed(file: Path, stored: Path) -> SampleIndex:
    """Return the index that the run has `stored` for `file`, or else make one, which has no signs."""
    found = stamp(file)
    index = read_index(stored, found[1]) if found else None
    return index or index_of([parsed_line(line) or {} for line in _lines(file)], 0, None)


@while_unchanged(FILES_CACHED)
def rows_with_text(file: Path, text: str) -> frozenset[int]:
    """Return the lines whose texts hold `text`, in whatever case, or that have the image whose hash it is."""
    wanted = text.lower()
    as_stored = json.dumps(wanted, ensure_ascii=False)[1:-1].translate(LINE_ENDS)
    content = _content(file)
    # Lowering bytes is far quicker, and is enough to find a text that is ASCII.
    lowered = content.lower() if wanted.isascii() else content.decode(errors="replace").lower().encode()
    needle = as_stored.encode(errors="backslashreplace")
    if needle not in lowered:
        return frozenset()
    lines = content.splitlines()
    candidates = {row: parsed_line(lines[row]) or {} for row, line in enumerate(lowered.splitlines()) if needle in line}
    return frozenset(row for row, sample in candidates.items() if _holds(sample, wanted))


@while_unchanged(FILES_CACHED)
def rows_with_sign(file: Path, sign: str) -> frozenset[int]:
    return frozenset(row for row, sample in samples_in(file).items() if SHOWN_BY_A_SAMPLE[sign](sample))


def texts(sample: Sample) -> Iterator[str]:
    """Yield the texts of a sample that a search looks in."""
    for name in SEARCHED:
        yield from _strings(sample.get(name))


def _holds(sample: Sample, wanted: str) -> bool:
    is_in_a_text = any(wanted in one.lower() for one in texts(sample))
    return is_in_a_text or any(image.digest == wanted for image in images_in([sample.get(name) for name in SEARCHED]))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield without_images(value)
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
