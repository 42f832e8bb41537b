"""A schedule is made of these kinds of step. `flows/runtime/steps/perform.py` says what each one does."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from stages.engines.base import Part

ModelStepKind = Literal["load", "restore", "set_aside", "put_back", "save", "rewind", "export"]
TransferKind = Literal["onload", "offload"]
Transport = Literal["alias", "handoff", "broadcast", "disk"]


@dataclass(frozen=True, kw_only=True)
class _Step:
    id: str
    after: tuple[str, ...] = ()
    streams: tuple[str, ...] = ()  # those of `after` whose chunks it may take as they finish


@dataclass(frozen=True, kw_only=True)
class _StageStep(_Step):
    stage: str
    kind: Literal["run"] = "run"

    @property
    def label(self) -> str:
        return self.stage


@dataclass(frozen=True, kw_only=True)
class DriverStep(_StageStep):
    """A `DriverStep` runs a stage that has no model."""

    model: None = None


@dataclass(frozen=True, kw_only=True)
class RunStep(_StageStep):
    """A `RunStep` runs a stage on its model's ranks."""

    model: str
    trains: bool


@dataclass(frozen=True, kw_only=True)
class TransferStep(_Step):
    """A `TransferStep` moves parts of a model onto its slots, or off them."""

    kind: TransferKind
    model: str
    parts: tuple[Part, ...]

    @property
    def label(self) -> str:
        return f"{self.kind} {self.model} {' + '.join(self.parts)}"


@dataclass(frozen=True, kw_only=True)
class SyncStep(_Step):
    """A `SyncStep` gives `model` the weights of the trainer `source`."""

    model: str
    source: str
    transport: Transport
    kind: Literal["sync"] = "sync"

    @property
    def label(self) -> str:
        return f"sync {self.model} from {self.source}"


@dataclass(frozen=True, kw_only=True)
class ModelStep(_Step):
    """A `ModelStep` loads, restores or stores one model."""

    kind: ModelStepKind
    model: str

    @property
    def label(self) -> str:
        return f"{self.kind} {self.model}"


Step = DriverStep | RunStep | TransferStep | SyncStep | ModelStep


class EpisodeParts(NamedTuple):
    """No step waits for one of a later part, so the parts can run one after another."""

    rollout: tuple[Step, ...]
    learn: tuple[Step, ...]
    sync: tuple[Step, ...]


def is_update(step: Step) -> bool:
    return isinstance(step, RunStep) and step.trains
