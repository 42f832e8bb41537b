"""What an episode's rounds came to. The journal has each, and a checkpoint those that it has not learnt from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from flows.store.checkpoints import Manifest
from flows.store.journal import Journal, Round
from stages.batch import Batch, Ragged
from stages.ops.call import Outcome
from stages.worker.record_format import decode, encode

PHASE = "rollout"  # of its record, and of its rounds' records
STAGE = "result"
FOLDER = "pending-rollouts"  # in a checkpoint, beside the models' folders. No model's name has a hyphen
Sums = dict[str, tuple[float, float | None]]


@dataclass(frozen=True)
class Pending:
    """The place in the prompt stream, and the groups before it that are neither in an episode nor dropped."""

    position: int
    next_group: int  # the id of the group at `position`
    first_version: int  # of the weights, when the run began to sample in rounds
    begun: Batch = field(default_factory=lambda: Batch({}))  # groups with an unfinished response
    ready: Batch = field(default_factory=lambda: Batch({}))  # finished and kept
    states: dict[str, Any] = field(default_factory=dict)  # of a round's stages in the driver

    @property
    def groups(self) -> int:
        return count_groups(self.begun) + count_groups(self.ready)


@dataclass(frozen=True)
class Rollout:
    batch: Batch  # the episode's groups, with the columns of a round's stages
    pending: Pending  # after it
    metrics: dict[str, Sums]  # by stage, over its rounds
    scoring: int  # how often the rewards had been changed when it was scored

    def as_outcome(self) -> Outcome:
        """Three batches of different lengths, each as a row of bytes."""
        pending = dict(vars(self.pending))
        batches = self.batch, pending.pop("begun"), pending.pop("ready")
        rows = [np.frombuffer(encode(np.zeros(0), Outcome(batch)), np.uint8) for batch in batches]
        state = {"pending": pending, "metrics": self.metrics, "scoring": self.scoring}
        return Outcome(Batch({"batches": Ragged.from_rows(rows, np.uint8)}), state=state)

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> "Rollout":
        batch, begun, ready = (decode(row.tobytes())[1].batch for row in outcome.batch["batches"])
        state = outcome.state
        return cls(batch, Pending(**state["pending"], begun=begun, ready=ready), state["metrics"], state["scoring"])


def count_groups(batch: Batch) -> int:
    return len(np.unique(batch["group_id"])) if len(batch) else 0


def write_rollout(journal: Journal, episode: int, rollout: Rollout) -> Rollout:
    """Gives it as a resumed run would read it."""
    record = journal.write(Round(PHASE, episode), STAGE, np.zeros(1, np.int64), rollout.as_outcome())
    return Rollout.from_outcome(record.outcome)


def read_rollout(journal: Journal, episode: int) -> Rollout | None:
    records = journal.read(Round(PHASE, episode), STAGE)
    return Rollout.from_outcome(records[0].outcome) if records else None


def as_files(rollouts: dict[int, Rollout]) -> dict[str, bytes]:
    """For a checkpoint."""
    return {
        f"{FOLDER}/{episode:06d}.safetensors": encode(np.zeros(0), rollout.as_outcome())
        for episode, rollout in rollouts.items()
    }


def rollout_files(manifest: Manifest) -> list[str]:
    return [name for name in manifest.files if name.startswith(f"{FOLDER}/")]


def checkpointed_rollouts(folder: Path, manifest: Manifest) -> dict[int, Rollout]:
    files = (folder / name for name in rollout_files(manifest))
    return {int(file.stem): Rollout.from_outcome(decode(file.read_bytes())[1]) for file in files}
