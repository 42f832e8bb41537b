"""An `EpisodeBatch` is what an episode's rounds came to. A checkpoint holds those that it has not learnt from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from flows.store.checkpoints import Manifest
from flows.store.journal import Journal, Round
from stages.batch import Batch, Ragged
from stages.ops.call import Outcome
from stages.worker.record_format import decode, encode

PHASE = "rollout"  # the journal's phase for an `EpisodeBatch` and for its rounds
STAGE = "result"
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

    def as_outcome(self) -> Outcome:
        """Encode the three batches, whose lengths differ, as one row of bytes each."""
        pending = dict(vars(self.pending))
        batches = self.batch, pending.pop("begun"), pending.pop("ready")
        rows = [np.frombuffer(encode(np.zeros(0), Outcome(batch)), np.uint8) for batch in batches]
        state = {"pending": pending, "metrics": self.metrics, "scoring": self.scoring}
        return Outcome(Batch({"batches": Ragged.from_rows(rows, np.uint8)}), state=state)

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> "EpisodeBatch":
        batch, begun, ready = (decode(row.tobytes())[1].batch for row in outcome.batch["batches"])
        state = outcome.state
        return cls(batch, Pending(**state["pending"], begun=begun, ready=ready), state["metrics"], state["scoring"])

    def write(self, journal: Journal, episode: int) -> "EpisodeBatch":
        """Journal the batch, and return it as a resumed run would read it."""
        record = journal.write(Round(PHASE, episode), STAGE, np.zeros(1, np.int64), self.as_outcome())
        return self.from_outcome(record.outcome)

    @classmethod
    def read(cls, journal: Journal, episode: int) -> "EpisodeBatch | None":
        records = journal.read(Round(PHASE, episode), STAGE)
        return cls.from_outcome(records[0].outcome) if records else None


def count_groups(batch: Batch) -> int:
    return len(np.unique(batch["group_id"])) if len(batch) else 0


def as_files(rollouts: dict[int, EpisodeBatch]) -> dict[str, bytes]:
    return {
        f"{FOLDER}/{episode:06d}.safetensors": encode(np.zeros(0), rollout.as_outcome())
        for episode, rollout in rollouts.items()
    }


def rollout_files(manifest: Manifest) -> list[str]:
    return [name for name in manifest.files if name.startswith(f"{FOLDER}/")]


def checkpointed_rollouts(folder: Path, manifest: Manifest) -> dict[int, EpisodeBatch]:
    files = (folder / name for name in rollout_files(manifest))
    return {int(file.stem): EpisodeBatch.from_outcome(decode(file.read_bytes())[1]) for file in files}


def waiting_positions(folder: Path, manifest: Manifest) -> list[int]:
    """Return the stream's positions of the groups that a checkpoint holds and has not learnt from."""
    rollouts = checkpointed_rollouts(folder, manifest)
    if not rollouts:
        return []
    pending = rollouts[max(rollouts)].pending
    batches = [pending.begun, pending.ready, *(rollouts[one].batch for one in rollouts if one > manifest.episode)]
    groups = {int(group) for batch in batches if len(batch) for group in batch["group_id"]}
    return [group + pending.position - pending.next_group for group in sorted(groups)]
