"""A step is given the run's resources, its own place in the run, and a way to call its ranks."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, TypeVar, TypeVarTuple

from conf.schema import Config
from flows.cluster.calls import Call, Lane, Waiter, WorkerGroups
from flows.plan.steps import Step
from flows.plan.types import Plan
from flows.process.errors import Halted, WorkerLost
from flows.runtime.experience import Experience
from flows.runtime.inputs import MultiTurn
from flows.store.directory import RunDirectory
from stages.worker.worker import Address, Report, Worker

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
WorkerMethod = Callable[[Worker, str, *Arguments], Result]
METERED = ("wait_s", "transmit_s", "tokens", "flops")  # the fields of a `Meter` that add up over a step's calls
RECORDED_AS = {"set_aside": "sync", "put_back": "sync"}  # reports count their time with the sync that needs them


def state_key(phase: str, stage: str) -> str:
    return f"{phase}.{stage}"


@dataclass
class WorkerState:
    """`WorkerState` is what the living workers hold, so that after a loss steps repeat only what it undid."""

    plan: Plan
    stage_states: dict[str, Any]  # `context.state` of each stage in the driver, by `state_key`
    slot_flops: float | None = None  # what one slot can do in a second
    loaded: set[str] = field(default_factory=set)
    versions: dict[str, int] = field(default_factory=dict)  # trainers and receivers whose weights are good
    applied: dict[str, int] = field(default_factory=dict)  # for each update, the last episode that the weights hold
    channels: dict[tuple[str, str], Address] = field(default_factory=dict)  # between worker groups
    # The surviving ends of channels to lost workers: the worker group, the address and whether it was the sender.
    broken_channels: list[tuple[str, Address, bool]] = field(default_factory=list)
    # The version and folder of a lagging generator's own weights, while an evaluation samples from newer ones.
    set_aside: dict[str, tuple[int, Path]] = field(default_factory=dict)

    def restored(self, model: str, version: int) -> None:
        self.versions[model] = version
        graph = self.plan.graphs["train"]
        self.applied |= {
            name: version for name, node in graph.items() if node.stage.trains and node.stage.model == model
        }

    def offloaded(self, model: str, parts: Iterable[str]) -> None:
        if "weights" in parts and self.plan.models[model].spec.discards_weights:
            self.versions.pop(model, None)

    def forget(self, worker_groups: set[str], models: set[str]) -> None:
        for name, placed in self.plan.models.items():
            if placed.worker_group in worker_groups or name in models:
                self.loaded.discard(name)
                self.versions.pop(name, None)
                self.set_aside.pop(name, None)
        for pair in [pair for pair in self.channels if worker_groups & set(pair)]:
            address = self.channels.pop(pair)
            self.broken_channels += [(worker_group, address, worker_group == pair[0]) for worker_group in pair]
        self.broken_channels = [end for end in self.broken_channels if end[0] not in worker_groups]


@dataclass(frozen=True)
class Resources:
    """All the steps of a run share these `Resources`, which know nothing of the loop."""

    config: Config
    plan: Plan
    directory: RunDirectory
    code: dict[str, str]  # from each `file.py:name` to the copy that workers import
    workers: WorkerGroups
    state: WorkerState
    turns: MultiTurn | None
    seed_names: dict[str, str]  # each model's `ModelSpec.seed_name`
    changed: frozenset[str] = frozenset()  # the settings that a resume has changed from this episode on
    steps_changed: bool = False  # whether some earlier episode had another number of optimizer steps
    round_states: dict[str, Any] | None = None  # in a round of a rollout, in place of `state.stage_states`
    first_version: int = 0  # in such a round: the oldest weights that the run has had

    @property
    def stage_states(self) -> dict[str, Any]:
        return self.state.stage_states if self.round_states is None else self.round_states

    def submit(
        self, model: str, rank: int, method: WorkerMethod[*Arguments, Result], *args: *Arguments, lane: Lane = "compute"
    ) -> Call[Result]:
        return self.workers.submit(self.plan.models[model].worker_group, rank, lane, method, model, *args)

    def submit_to_all(
        self, model: str, method: WorkerMethod[*Arguments, Result], *args: *Arguments, lane: Lane = "compute"
    ) -> list[Call[Result]]:
        return [self.submit(model, rank, method, *args, lane=lane) for rank in range(self.plan.models[model].ranks)]


@dataclass
class StepContext:
    """A `StepContext` waits for the calls of one step, and adds up what each rank reports."""

    resources: Resources
    step: Step
    title: str
    schedule: str  # a key of the plan's `phases`
    episode: int
    experience: Experience
    folder: Path | None  # what `save` and `export` write to
    peer_failed: Event  # set once another step of this schedule has failed
    notes: dict[str, Any] = field(default_factory=lambda: {"source": "computed"})  # for its line of steps.jsonl

    def __post_init__(self) -> None:
        self.waiter = self._new_waiter()
        self._ranks: dict[int, dict[str, Any]] = {}
        self._start = time.time()

    @property
    def data_note(self) -> str:
        """Name the held-out rows for a stage's errors and warnings, since they may lack what the training rows have."""
        runtime, name = self.resources.config.runtime, self.eval_set
        setting = f"eval_sets.{name}" if name else "eval_data_path"
        path = runtime.eval_sets[name] if name else runtime.eval_data_path
        if self.schedule == "eval" and self.resources.config.tasks and not name:
            return "\nThese are the tasks' held-out rows."
        is_held_out = self.schedule == "eval" and path
        return f"\nThese are the held-out rows of {path} (runtime.{setting})." if is_held_out else ""

    @property
    def eval_set(self) -> str:
        return self.experience.round.phase.partition("_")[2] if self.schedule == "eval" else ""

    def call_all(
        self, model: str, method: WorkerMethod[*Arguments, Result], *args: *Arguments, lane: Lane = "compute"
    ) -> list[Result]:
        return self.wait(self.resources.submit_to_all(model, method, *args, lane=lane))

    def wait(self, calls: list[Call[Result]]) -> list[Result]:
        try:
            return [report.value for report in self.waiter.all(calls, self.count)]
        except WorkerLost as lost:
            if lost.worker_groups:  # the others are left inside a collective with it
                lost.worker_groups |= {call.worker_group for call in calls}
            raise

    def pause(self, seconds: float) -> None:
        """Wait for `seconds`, and then start the step's deadline anew."""
        if self.resources.workers.halt.wait(seconds):
            raise Halted("the run is ending")
        self.waiter = self._new_waiter()

    def count(self, call: Call, report: Report) -> None:
        if call.model != self.step.model:
            return
        meter = report.meter
        sums = {"seconds": report.seconds} | {name: getattr(meter, name) for name in METERED}
        entry = self._ranks.setdefault(call.rank, dict.fromkeys([*sums, "peak_bytes"], 0))
        entry.update({name: round(entry[name] + amount, 6) for name, amount in sums.items()})
        entry["peak_bytes"] = max(entry["peak_bytes"], report.peak_bytes)
        if meter.images:
            entry["images"] = entry.get("images", 0) + meter.images
        if report.device_bytes:
            entry["device_bytes"] = max(entry.get("device_bytes", 0), report.device_bytes)
        entry.update({name: entry.get(name, 0) + packets for name, packets in report.traffic.items()})
        if meter.profiled:
            self.notes["profiled"] = True

    def record(self) -> dict[str, Any]:
        step, plan = self.step, self.resources.plan
        placed = plan.models.get(step.model or "")
        peak = plan.estimate.peaks.get(self.schedule, {}).get(step.id)
        ranks = [
            {"rank": rank, "host": self.resources.workers.host(placed.worker_group, rank), **entry}
            for rank, entry in sorted(self._ranks.items())
            if placed
        ]
        return {
            "episode": self.episode,
            "phase": "eval" if self.schedule == "eval" else "train",
            "schedule": self.schedule,
            "id": step.id,
            "kind": RECORDED_AS.get(step.kind, step.kind),
            "stage": step.stage if step.kind == "run" else None,
            "model": step.model,
            "pool": placed and placed.pool,
            "slots": placed.slots if placed else (),
            "estimated_peak_bytes": round(peak.total) if peak else None,
            "start": self._start,
            "end": time.time(),
            **({"eval_set": self.eval_set} if self.eval_set else {}),
            **self.notes,
            "ranks": ranks,
        }

    def _new_waiter(self) -> Waiter:
        setting = "start_timeout_s" if self.schedule == "start" else "step_timeout_s"
        timeout_s = getattr(self.resources.config.runtime, setting)
        return Waiter(self.resources.workers, self.title, timeout_s, f"runtime.{setting}")
