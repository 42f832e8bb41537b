"""An `EpisodeBatch` is what an episode's rounds came to. A checkpoint holds those that it has not learnt from."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from flows.store import durable
from flows.store.checkpoints import Manifest
from flows.store.journal import Journal, Round, Sealed, write_sealed
from stages.batch import Batch
from stages.ops.call import Outcome
from stages.worker.record_format import decode_nested, plain
from stages.worker.record_stream import RecordStream

PHASE = "rollout"  # the journal's phase for an `EpisodeBatch` and for its rounds
STAGE = "result"
RESTORED = "result-restored"  # in place of `STAGE`, for the copy of a checkpoint's
BATCHES = "batches"  # the record's only column
FOLDER = "pending-rollouts"  # in a checkpoint, beside the models' folders. No model's name has a hyphen
Sums = dict[str, tuple[float, float | None]]


@dataclass(frozen=True)
class Pending:
    """`Pending` is a place in the prompt stream, with the groups before it that are neither trained on nor dropped."""

    position: int
    next_group: int  # the id of the group at `position`
    first_version: int  # the weights' version when the run began to sample in rounds
    begun: Batch = field(default_factory=lambda: Batch({}))  # groups with an unfinished response
    ready: Batch = field(default_factory=lambda: Batch({}))  # finished and kept
    states: dict[str, Any] = field(default_factory=dict)  # of a round's stages in the driver

    @property
    def groups(self) -> int:
        return count_groups(self.begun) + count_groups(self.ready)


@dataclass(frozen=True)
class EpisodeBatch:
    batch: Batch  # the episode's groups, with the columns of a round's stages
    pending: Pending  # what is left for later episodes
    metrics: dict[str, Sums]  # by stage, over its rounds
    scoring: int  # how often the rewards had been changed when it was scored
    record: Sealed | None = None  # its file, in which the large token columns stay

    def write(self, journal: Journal, episode: int) -> "EpisodeBatch":
        """Journal the batch, and return it as a resumed run would read it. It then needs none of its rounds' files."""
        record, inner, state = self._as_record()
        sealed = journal.write_pieces(Round(PHASE, episode), STAGE, record)
        offsets = accumulate((one.size for one in inner), initial=record.offsets[f"values/{BATCHES}"])
        batches = [one.stored_batch(sealed.file, offset) for one, offset in zip(inner, offsets, strict=False)]
        return self._of(batches, json.loads(json.dumps(state, default=plain)), sealed)

    @classmethod
    def read(cls, journal: Journal, episode: int) -> "EpisodeBatch | None":
        found = next(journal.contents(Round(PHASE, episode), STAGE), None)
        return cls.decode(*found) if found else None

    @classmethod
    def decode(cls, file: Path, content: bytes) -> "EpisodeBatch":
        return cls._of(*decode_nested(content, file, BATCHES), Sealed(file, hashlib.sha256(content).hexdigest()))

    def save(self, path: Path) -> Sealed:
        assert self.record, "only a journalled batch is saved"
        durable.link_or_copy(self.record.file, path)
        return Sealed(path, self.record.sha256)

    def save_pending(self, path: Path) -> Sealed:
        """Save an episode that has been learnt from, of which only what waits is needed again."""
        return write_sealed(path, replace(self, batch=Batch({}))._as_record()[0])

    @classmethod
    def _of(cls, batches: list[Batch], state: dict[str, Any], record: Sealed) -> "EpisodeBatch":
        batch, begun, ready = batches
        pending = Pending(**state["pending"], begun=begun, ready=ready)
        return cls(batch, pending, state["metrics"], state["scoring"], record)

    def _as_record(self) -> tuple[RecordStream, list[RecordStream], dict[str, Any]]:
        """Return the record, those in it, and its state. The three batches differ in length, so each is one row."""
        pending = dict(vars(self.pending))
        batches = self.batch, pending.pop("begun"), pending.pop("ready")
        inner = [RecordStream(np.zeros(0), Outcome(batch)) for batch in batches]
        state = {"pending": pending, "metrics": self.metrics, "scoring": self.scoring}
        return RecordStream(np.zeros(1, np.int64), Outcome(Batch({}), state=state), {BATCHES: inner}), inner, state


def count_groups(batch: Batch) -> int:
    return len(np.unique(batch["group_id"])) if len(batch) else 0


def as_files(rollouts: dict[int, EpisodeBatch], learnt_through: int) -> dict[str, Callable[[Path], Sealed]]:
    """Return a checkpoint's files by name, each as a function that writes it to a path."""
    return {
        f"{FOLDER}/{episode:06d}.safetensors": rollout.save_pending if episode <= learnt_through else rollout.save
        for episode, rollout in rollouts.items()
    }


def rollout_files(manifest: Manifest) -> list[str]:
    return [name for name in manifest.files if name.startswith(f"{FOLDER}/")]


def checkpointed_rollouts(folder: Path, manifest: Manifest) -> dict[int, EpisodeBatch]:
    files = (folder / name for name in rollout_files(manifest))
    return {int(file.stem): EpisodeBatch.decode(file, file.read_bytes()) for file in files}


def restored_rollouts(folder: Path, manifest: Manifest, journal: Journal) -> dict[int, EpisodeBatch]:
    """Return a checkpoint's rollouts from copies in the journal, since it may be pruned before they are learnt from."""
    restored = {}
    for file in (folder / name for name in rollout_files(manifest)):
        copy = journal.write_pieces(Round(PHASE, int(file.stem)), RESTORED, durable.pieces_of(file)).file
        restored[int(file.stem)] = EpisodeBatch.decode(copy, copy.read_bytes())
    return restored


def waiting_positions(folder: Path, manifest: Manifest) -> list[int]:
    """Return the stream's positions of the groups that a checkpoint holds and has not learnt from."""
    rollouts = checkpointed_rollouts(folder, manifest)
    if not rollouts:
        return []
    pending = rollouts[max(rollouts)].pending
    batches = [pending.begun, pending.ready, *(rollouts[one].batch for one in rollouts if one > manifest.episode)]
    groups = {int(group) for batch in batches if len(batch) for group in batch["group_id"]}
    return [group + pending.position - pending.next_group for group in sorted(groups)]
