"""The journal holds each finished stage's output, or each finished chunk of it, as one safetensors file.

    journal/000012/train.generation.000128.<checksum>.safetensors

The path holds the episode, the phase, the stage, the chunk's first row and the start of the file's SHA-256.
"""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flows.store import durable
from stages.ops.call import Outcome
from stages.worker.record_format import CHECKSUM_DIGITS, Chunk, Draft, checksum, decode, decode_parts, encode_parts

EPISODE = re.compile(r"[0-9]{6,}")
RECORD = re.compile(r"(?P<place>\w+\.[\w-]+)\.[0-9]{6,}\.(?P<checksum>[0-9a-f]{16})\.safetensors")
WRITTEN = re.compile(rf"{RECORD.pattern}((\.rota)?\.partial)?")
ANSWERS = "-answers"  # after a stage's name: the rewards that it was given for unfinished chunks
DRAWN = "drawn-prompts"  # in place of a stage: the rows that tasks' shares or a curriculum gave an episode
log = logging.getLogger("rota")


class Round(NamedTuple):
    """A `Round` is one pass of a schedule over a batch of prompts, and the key of that pass's records."""

    phase: str  # `train`, `rollout`, `eval`, or `eval_NAME` for a named held-out set
    episode: int
    number: int = 0  # of a rollout's rounds, from 1
    inputs: str = ""  # a digest of such a round's rows

    def place(self, stage: str) -> str:
        return f"{self.phase}_{self.number}_{self.inputs}.{stage}" if self.number else f"{self.phase}.{stage}"


@dataclass(frozen=True)
class Record:
    rows: np.ndarray  # which rows of the episode's batch it holds
    outcome: Outcome
    file: Path | None  # None if it was taken from a stored rollout

    def discard(self) -> None:
        if self.file:
            self.file.unlink()


class Sealed(NamedTuple):
    """`Sealed` is a file with the SHA-256 of what was written to it."""

    file: Path
    sha256: str


def write_sealed(
    path: Path, pieces: Iterable[bytes | memoryview], named: Callable[[str], Path] | None = None
) -> Sealed:
    """Write `pieces` to `path`, or to the path that `named` makes of their checksum."""
    digest = hashlib.sha256()

    def hashed() -> Iterator[bytes | memoryview]:
        for piece in pieces:
            digest.update(piece)
            yield piece

    def final() -> Path:
        return named(digest.hexdigest()[:CHECKSUM_DIGITS]) if named else path

    durable.write_parts(path, hashed(), final)
    return Sealed(final(), digest.hexdigest())


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, episode: int) -> Path:
        return self.folder / f"{episode:06d}"

    def chunk(self, key: Round, stage: str, rows: np.ndarray) -> Chunk:
        return Chunk(rows, self.path(key.episode) / f"{key.place(stage)}.{rows[0]:06d}")

    def commit(self, rows: np.ndarray, draft: Draft) -> Record:
        durable.rename(draft.temporary, draft.file)
        return Record(rows, draft.outcome, draft.file)

    def write(self, key: Round, stage: str, rows: np.ndarray, outcome: Outcome) -> Record:
        parts = encode_parts(rows, outcome)
        file = self.chunk(key, stage, rows).file(checksum(parts))
        durable.write_parts(file, parts)
        return Record(*decode_parts(parts, file), file)  # as a resumed run would read it, so that the two cannot differ

    def write_pieces(self, key: Round, stage: str, pieces: Iterable[bytes | memoryview]) -> Sealed:
        """Write a stage's only record, which is never in memory as a whole."""
        chunk = self.chunk(key, stage, np.zeros(1, np.int64))
        return write_sealed(chunk.file("0" * CHECKSUM_DIGITS), pieces, chunk.file)

    def read(self, key: Round, stage: str, remove_damaged: bool = True) -> list[Record]:
        return [Record(*decode(content, file), file) for file, content in self.contents(key, stage, remove_damaged)]

    def contents(self, key: Round, stage: str, remove_damaged: bool = True) -> Iterator[tuple[Path, bytes]]:
        """Yield the file and the bytes of each whole record."""
        for file, name in durable.named(self.path(key.episode), RECORD):
            if name["place"] != key.place(stage):
                continue
            content = file.read_bytes()
            if checksum([content]) == name["checksum"]:
                yield file, content
            elif remove_damaged:
                log.warning("The journal record %s is damaged. Its rows are computed again.", file)
                file.unlink()

    def files(self, episode: int) -> dict[Path, tuple[str, str]]:
        """Return the file of each record of an episode, with its phase and its stage."""
        places = {file: name["place"].partition(".") for file, name in durable.named(self.path(episode), RECORD)}
        return {file: (phase, stage.removesuffix(ANSWERS)) for file, (phase, _, stage) in places.items()}

    def discard(self, key: Round) -> None:
        """Remove the records of `key`'s phase, which may be of other rows than it is about to get."""
        for file, (phase, _) in self.files(key.episode).items():
            if phase == key.phase:
                file.unlink()

    def episodes(self) -> list[int]:
        folders = [folder for folder, _ in durable.named(self.folder, EPISODE) if durable.named(folder, RECORD)]
        return sorted(int(folder.name) for folder in folders if folder == self.path(int(folder.name)))

    def prune(self, through: int, spared: range = range(0)) -> None:
        for episode in self.episodes():
            if episode <= through and episode not in spared:
                for file, _ in durable.named(self.path(episode), WRITTEN):
                    file.unlink()
                durable.remove_if_empty(self.path(episode))
