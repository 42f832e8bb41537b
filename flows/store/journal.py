"""Each finished stage's output, or each finished chunk of it, as one safetensors file.

    journal/000012/train.generation.000128.<checksum>.safetensors

The path holds the episode, the phase, the stage, the chunk's first row and the start of the file's SHA-256.
"""

import hashlib
import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from flows.store import durable
from stages.batch import Batch, Ragged
from stages.ops.call import Outcome

FORMAT_VERSION = 1
EPISODE = re.compile(r"[0-9]{6,}")
RECORD = re.compile(r"(?P<place>\w+\.[\w-]+)\.[0-9]{6,}\.(?P<checksum>[0-9a-f]{16})\.safetensors")
WRITTEN = re.compile(rf"{RECORD.pattern}((\.rota)?\.partial)?")
ANSWERS = "-answers"  # after a stage's name: the rewards that it was given for unfinished chunks
log = logging.getLogger("rota")


class Round(NamedTuple):
    """One pass of a schedule over a batch of prompts. It is the key of that pass's records."""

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


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, episode: int) -> Path:
        return self.folder / f"{episode:06d}"

    def write(self, key: Round, stage: str, rows: np.ndarray, outcome: Outcome) -> Record:
        content = encode(rows, outcome)
        file = self.path(key.episode) / f"{key.place(stage)}.{rows[0]:06d}.{_checksum(content)}.safetensors"
        durable.write_file(file, content)
        return Record(*decode(content), file)  # as a resumed run would read it, so that the two cannot differ

    def read(self, key: Round, stage: str) -> list[Record]:
        records = []
        for file, name in durable.named(self.path(key.episode), RECORD):
            if name["place"] != key.place(stage):
                continue
            content = file.read_bytes()
            if _checksum(content) == name["checksum"]:
                records.append(Record(*decode(content), file))
            else:
                log.warning("The journal record %s is damaged. Its rows are computed again.", file)
                file.unlink()
        return records

    def files(self, episode: int) -> dict[Path, tuple[str, str]]:
        """Each record of an episode, with its phase and its stage."""
        places = {file: name["place"].partition(".") for file, name in durable.named(self.path(episode), RECORD)}
        return {file: (phase, stage.removesuffix(ANSWERS)) for file, (phase, _, stage) in places.items()}

    def episodes(self) -> list[int]:
        """Those that have a record."""
        folders = [folder for folder, _ in durable.named(self.folder, EPISODE) if durable.named(folder, RECORD)]
        return sorted(int(folder.name) for folder in folders if folder == self.path(int(folder.name)))

    def prune(self, through: int) -> None:
        for episode in self.episodes():
            if episode <= through:
                for file, _ in durable.named(self.path(episode), WRITTEN):
                    file.unlink()
                durable.remove_if_empty(self.path(episode))


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def encode(rows: np.ndarray, outcome: Outcome) -> bytes:
    arrays, others = {"rows": rows}, {}
    for name, column in outcome.batch.columns.items():
        if isinstance(column, Ragged):
            arrays |= {f"values/{name}": column.values, f"lengths/{name}": column.lengths}
        elif isinstance(column, np.ndarray):
            arrays[f"array/{name}"] = column
        else:
            others[name] = column
    rest = {
        "format": FORMAT_VERSION,
        "columns": others,
        "metrics": outcome.metrics,
        "warnings": outcome.warnings,
        "state": outcome.state,
    }
    arrays["json"] = np.frombuffer(json.dumps(rest, default=_plain).encode(), np.uint8)
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a stage may write numbers, arrays, token columns and JSON values, not a {type(value).__name__}")


def decode(content: bytes) -> tuple[np.ndarray, Outcome]:
    arrays = safetensors.numpy.load(content)
    rest = json.loads(arrays["json"].tobytes())
    columns: dict[str, Any] = {name: tuple(values) for name, values in rest["columns"].items()}
    for key, array in arrays.items():
        kind, _, name = key.partition("/")
        if kind in ("array", "values"):
            columns[name] = array if kind == "array" else Ragged(array, arrays[f"lengths/{name}"])
    metrics = {name: (total, count) for name, (total, count) in rest["metrics"].items()}
    return arrays["rows"], Outcome(Batch(columns), metrics, rest["warnings"], rest["state"])
