"""A `Plan` holds every decision about devices, order and offload. It is made once and never changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

from flows.plan.steps import EpisodeParts, Step
from stages.backends.sglang.interpreter import Install
from stages.engines.base import ModelSpec, Part
from stages.processes.remote import Node
from stages.stage import Binding

Slot = tuple[str, int]  # a pool's name, and an index in it
Holding = tuple[str, Part]  # a model's name, and one of its parts


@dataclass(frozen=True)
class StageNode:
    """A `StageNode` is a stage in its graph."""

    stage: Binding
    after: tuple[str, ...]  # the stages that must finish first
    producers: tuple[str, ...]  # the stages whose columns it reads


Graph = dict[str, StageNode]  # in an order that respects `after`


@dataclass(frozen=True)
class Placed:
    spec: ModelSpec
    pool: str
    slots: tuple[int, ...]  # empty for a function or service
    worker_group: str

    @cached_property
    def places(self) -> frozenset[Slot]:
        return frozenset((self.pool, slot) for slot in self.slots)

    @property
    def ranks(self) -> int:
        return len(self.slots) or 1


@dataclass(frozen=True)
class WorkerGroup:
    """A `WorkerGroup` is the models that share one process on each of their slots, and so fail together."""

    pool: str
    slots: tuple[int, ...]
    models: tuple[str, ...]

    @property
    def ranks(self) -> int:
        return len(self.slots) or 1


@dataclass(frozen=True)
class Pool:
    size: int
    block: int  # runs of this many slots must lie on one node, which keeps tensor parallelism inside it


@dataclass(frozen=True)
class Placement:
    pools: dict[str, Pool]
    worker_groups: dict[str, WorkerGroup]
    models: dict[str, Placed]

    @property
    def total_gpus(self) -> int:
        return sum(pool.size for pool in self.pools.values())

    def source_of(self, receiver: Placed) -> Placed:
        assert receiver.spec.source, f"'{receiver.spec.name}' is synced from no trainer"
        return self.models[receiver.spec.source]

    def needs(self, model: str, *parts: Part) -> frozenset[Holding]:
        """Return what must be resident to use these `parts` of a model, whose weights may be another's."""
        spec = self.models[model].spec
        shared: set[Holding] = {(spec.shares, "weights")} if spec.shares and "weights" in parts else set()
        return frozenset({(model, part) for part in parts if part in spec.parts} | shared)


@dataclass(frozen=True)
class Hardware:
    """`Hardware` describes the machines to plan for. None means unknown."""

    device: Literal["cpu", "cuda"]
    nodes: tuple[int, ...] | None = None  # the slots of each
    slot_bytes: float | None = None
    host_bytes: float | None = None
    old_gpus: bool = False  # True if the GPUs only emulate bf16
    gpu_obstacle: str | None = None  # why the GPUs that are there cannot be used, and what to do about it
    # What the GPUs' machine has of SGLang, by each value of `sglang.python`. Empty where it was not asked.
    sglang: Mapping[str | None, Install] = field(default_factory=dict, hash=False)
    machines: tuple[Node, ...] = field(default=(), compare=False)  # the nodes that were found, in the order of `nodes`

    @property
    def bf16(self) -> bool:
        """Return whether `dtype=auto` means bf16."""
        return self.device == "cuda" and not self.old_gpus

    def as_json(self) -> dict[str, Any]:
        names = [entry.name for entry in fields(self) if entry.name not in ("sglang", "machines")]
        return {name: getattr(self, name) for name in names}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Hardware":
        return replace(cls(**stored), nodes=stored["nodes"] and tuple(stored["nodes"]))


@dataclass(frozen=True)
class Peak:
    """A `Peak` is the most that a step's fullest slot holds."""

    slot: Slot
    held: dict[str, float]  # bytes of weights, gradients, optimizer, activations, logits, kv_cache and buffers
    moved: float  # bytes that it offloads, onloads or syncs, over all slots

    @property
    def total(self) -> float:
        return sum(self.held.values())


@dataclass(frozen=True)
class Reserve:
    """A `Reserve` is the bytes of a node's memory that rollouts cannot have."""

    models: float = 0.0  # on the fullest node with slots
    sandboxes: float = 0.0  # of the reward `code`
    slot_resource: str = ""  # only a node with this Ray resource has slots. With none, any node may
    most_bytes: float | None = None  # `cluster.host_memory_gb`


@dataclass(frozen=True)
class NodeRollouts:
    node: int  # its index in `Estimate.host`
    cores: int | None
    running: int
    paused: int
    bytes: float
    bound: str  # the cause of `running`: `cores`, `memory` or `rollout.concurrency`


@dataclass(frozen=True)
class TaskRollouts:
    at_once: int  # `rollout.concurrency` in effect
    bytes_each: float
    per_core: int | None  # the most that run on one core, if they have sandboxes
    why_on_the_driver: str  # "" if they spread, or there is one node
    nodes: tuple[NodeRollouts, ...]


@dataclass(frozen=True)
class Estimate:
    peaks: dict[str, dict[str, Peak]] = field(default_factory=dict)  # by phase and step; none where sizes are unknown
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # parameters, and each part's bytes on a slot
    host: list[dict[str, float]] = field(default_factory=list)  # for each node, bytes by use
    disk: dict[str, float] = field(default_factory=dict)
    shortfalls: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()
    lengths: str = ""  # the longest row that the plan has room for, and why
    reserve: Reserve = Reserve()
    rollouts: dict[str, TaskRollouts] = field(default_factory=dict)  # by task, if it has users' code


@dataclass(frozen=True)
class Rounds:
    """`Rounds` says how a run samples when it runs ahead, has partial rollouts or uses dynamic sampling."""

    stages: tuple[str, ...]  # what a round runs, in order: the inputs of `generation`, that stage, the others
    generation: str  # the stage whose responses are trained on
    max_staleness: int
    tokens_per_round: int | None
    drops: tuple[str, ...]  # the reasons for which a group is replaced
    max_rounds: int
    greatest_lag: int  # the most updates between the weights that sample a token and those that learn from it


@dataclass(frozen=True)
class TimeEstimate:
    """A `TimeEstimate` is the predicted seconds of an episode, and what the prediction rests on."""

    steps: dict[str, dict[str, float]]  # by step and cause
    episode: float
    low: float
    high: float
    episodes: int | None  # None where the data decides
    idle: dict[str, float]  # by pool, the share of an episode in which a slot runs no stage
    bottleneck: str  # the longest step
    deadline: float
    profile: str
    calibrated_on: str | None
    prompt_tokens: float
    response_tokens: float
    longest_response: float
    assumed: tuple[str, ...]  # the settings that would replace a guessed length
    left_out: tuple[str, ...]

    def seconds(self, step: str) -> float:
        return sum(self.steps[step].values())


@dataclass(frozen=True)
class Plan:
    workflow: str
    hardware: Hardware
    placement: Placement
    graphs: dict[str, Graph]  # `train` and `eval`
    # `start`, `train`, `eval`, `save` and `export`. `start` ends at rest; the others begin and end there.
    phases: dict[str, tuple[Step, ...]]
    parts: EpisodeParts  # the steps of `train`, divided
    at_rest: frozenset[Holding]
    estimate: Estimate
    rounds: Rounds | None = None  # with it, `parts.rollout` is one round, which begins and ends at rest
    timing: TimeEstimate | None = None  # `timing.with_timing` adds it. Nothing that runs depends on it

    @property
    def episode(self) -> tuple[Step, ...]:
        """Return the steps of an episode. A workflow that trains nothing has one episode, its evaluation."""
        return self.phases["train" if self.trains else "eval"]

    @property
    def models(self) -> dict[str, Placed]:
        return self.placement.models

    @property
    def stages(self) -> list[Binding]:
        return [node.stage for graph in self.graphs.values() for node in graph.values()]

    @property
    def trains(self) -> bool:
        return bool(self.graphs["train"])

    @property
    def fits(self) -> bool | None:
        if self.estimate.shortfalls:
            return False
        return None if self.estimate.unknown else True
