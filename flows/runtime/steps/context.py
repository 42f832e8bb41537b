"""What a step is given: the run's resources, its own place in the run, and a way to call its ranks."""

import time
from collections.abc import Callable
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
from flows.runtime.worker_state import WorkerState
from flows.store.directory import RunDirectory
from stages.worker.worker import Report, Worker

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
RECORDED_AS = {"set_aside": "sync", "put_back": "sync"}  # reports count their time with the sync that needs them


@dataclass(frozen=True)
class Resources:
    """What all the steps of a run share. It knows nothing of the loop."""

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
        self,
        model: str,
        rank: int,
        method: Callable[[Worker, str, *Arguments], Result],
        *args: *Arguments,
        lane: Lane = "compute",
    ) -> Call[Result]:
        return self.workers.submit(self.plan.models[model].worker_group, rank, lane, method, model, *args)

    def submit_to_all(
        self, model: str, method: Callable[[Worker, str, *Arguments], Result], *args: *Arguments, lane: Lane = "compute"
    ) -> list[Call[Result]]:
        return [self.submit(model, rank, method, *args, lane=lane) for rank in range(self.plan.models[model].ranks)]


@dataclass
class StepContext:
    """One step in progress. It waits for the step's calls, and adds up what each rank reports."""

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
        """For a stage's errors and warnings: held-out rows may lack what the training rows have."""
        runtime, name = self.resources.config.runtime, self.eval_set
        setting, path = (
            (f"eval_sets.{name}", runtime.eval_sets[name]) if name else ("eval_data_path", runtime.eval_data_path)
        )
        is_held_out = self.schedule == "eval" and path
        return f"\nThese are the held-out rows of {path} (runtime.{setting})." if is_held_out else ""

    @property
    def eval_set(self) -> str:
        """Empty unless the rows are those of a named held-out set."""
        return self.experience.round.phase.partition("_")[2] if self.schedule == "eval" else ""

    def call_all(
        self, model: str, method: Callable[[Worker, str, *Arguments], Result], *args: *Arguments, lane: Lane = "compute"
    ) -> list[Result]:
        """Runs a method of `Worker` on every rank of `model`, and gives their results."""
        return self.wait(self.resources.submit_to_all(model, method, *args, lane=lane))

    def wait(self, calls: list[Call[Result]]) -> list[Result]:
        try:
            return [report.value for report in self.waiter.all(calls, self.count)]
        except WorkerLost as lost:
            if lost.worker_groups:  # the others are left inside a collective with it
                lost.worker_groups |= {call.worker_group for call in calls}
            raise

    def pause(self, seconds: float) -> None:
        """For a wait with a limit of its own. The step's deadline starts anew after it."""
        if self.resources.workers.halt.wait(seconds):
            raise Halted("the run is ending")
        self.waiter = self._new_waiter()

    def count(self, call: Call, report: Report) -> None:
        if call.model != self.step.model:
            return
        meter = report.meter
        sums = {
            "seconds": report.seconds,
            "wait_s": meter.wait_s,
            "transmit_s": meter.transmit_s,
            "tokens": meter.tokens,
            "flops": meter.flops,
        }
        entry = self._ranks.setdefault(call.rank, dict.fromkeys([*sums, "peak_bytes"], 0))
        entry.update({name: round(entry[name] + amount, 6) for name, amount in sums.items()})
        entry["peak_bytes"] = max(entry["peak_bytes"], report.peak_bytes)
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
