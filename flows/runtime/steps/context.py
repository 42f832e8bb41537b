"""One pass through one of the plan's schedules."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flows.cluster.calls import Call, Lane, Waiter
from flows.plan.types import Step
from flows.process.errors import Halted, WorkerLost
from flows.runtime.experience import Experience
from flows.runtime.metrics import stage_metrics
from stages.batch import Batch
from stages.worker.worker import Report

if TYPE_CHECKING:
    from flows.runtime.run import Run

RECORDED_AS = {"set_aside": "sync", "put_back": "sync"}  # reports count their time with the sync that needs them


@dataclass
class ScheduleRun:
    run: Run
    name: str  # a key of the plan's `phases`
    episode: int
    experience: Experience
    folder: Path | None = None  # what `save` and `export` write to
    records: list[dict[str, Any]] = field(default_factory=list)  # of its finished steps, as in steps.jsonl
    errors: list[BaseException] = field(default_factory=list)

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.run.plan.phases[self.name]

    def title(self, step: Step) -> str:
        return f"{self.heading} / {step.label}"

    @property
    def heading(self) -> str:
        if self.name in ("start", "export"):
            return self.name
        return f"episode {self.episode}" + ("" if self.name == "train" else f" {self.name}")

    @property
    def data_note(self) -> str:
        """For a stage's errors and warnings: held-out rows may lack what the training rows have."""
        path = self.run.config.runtime.eval_data_path
        return (
            f"\nThese are the held-out rows of {path} (runtime.eval_data_path)." if self.name == "eval" and path else ""
        )

    def raise_errors(self) -> None:
        """The first fault, or else all the losses as one. A step that was only halted is not the cause."""
        losses = [error for error in self.errors if isinstance(error, WorkerLost)]
        faults = [error for error in self.errors if not isinstance(error, WorkerLost | Halted)]
        if self.errors:
            raise faults[0] if faults else WorkerLost.merged(losses) if losses else self.errors[0]

    def metrics(self) -> dict[str, float]:
        return stage_metrics(self.experience)

    def batch(self) -> Batch:
        return self.experience.everything()


class Turn:
    """One step in progress: sends its calls, and adds up what each rank reports."""

    def __init__(self, phase: ScheduleRun, step: Step) -> None:
        self.phase, self.step, self.run = phase, step, phase.run
        self.waiter = self._new_waiter()
        self.metadata: dict[str, Any] = {"source": "computed"}
        self._ranks: dict[int, dict[str, Any]] = {}
        self._start = time.time()

    def pause(self, seconds: float) -> None:
        """For a wait with a limit of its own. The step's deadline starts anew after it."""
        if self.run.workers.halt.wait(seconds):
            raise Halted("the run is ending")
        self.waiter = self._new_waiter()

    def _new_waiter(self) -> Waiter:
        setting = "start_timeout_s" if self.phase.name == "start" else "step_timeout_s"
        timeout_s = getattr(self.run.config.runtime, setting)
        return Waiter(self.run.workers, self.phase.title(self.step), timeout_s, f"runtime.{setting}")

    def submit(self, model: str, rank: int, action: str, *args: Any, lane: Lane = "compute") -> Call:
        return self.run.workers.submit(self.run.plan.models[model].worker_group, rank, lane, action, model, *args)

    def to_all(self, model: str, action: str, *args: Any, lane: Lane = "compute") -> list[Call]:
        return [self.submit(model, rank, action, *args, lane=lane) for rank in range(self.run.plan.models[model].ranks)]

    def finish(self, calls: list[Call]) -> list[Any]:
        try:
            return [report.value for report in self.waiter.all(calls, self.count)]
        except WorkerLost as lost:
            if lost.worker_groups:  # the others are left inside a collective with it
                lost.worker_groups |= {call.worker_group for call in calls}
            raise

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
        self.metadata |= {"profiled": True} if meter.profiled else {}

    def record(self) -> dict[str, Any]:
        step, phase = self.step, self.phase
        placed = self.run.plan.models.get(step.model or "")
        peak = self.run.plan.estimate.peaks.get(phase.name, {}).get(step.id)
        ranks = [
            {"rank": rank, "host": self.run.workers.host(placed.worker_group, rank), **entry}
            for rank, entry in sorted(self._ranks.items())
            if placed
        ]
        return {
            "episode": phase.episode,
            "phase": "eval" if phase.name == "eval" else "train",
            "schedule": phase.name,
            "id": step.id,
            "kind": RECORDED_AS.get(step.kind, step.kind),
            "stage": step.stage,
            "model": step.model,
            "pool": placed and placed.pool,
            "slots": placed.slots if placed else (),
            "estimated_peak_bytes": round(peak.total) if peak else None,
            "start": self._start,
            "end": time.time(),
            **self.metadata,
            "ranks": ranks,
        }
