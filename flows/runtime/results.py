"""What a run leaves for its user: metrics, samples and the exported model."""

import shutil
import time
from typing import Any

from flows.report.throughput import throughput
from flows.runtime.run import Run
from flows.runtime.steps.context import ScheduleRun
from flows.store import durable
from flows.store.exported import replace_export
from flows.store.samples import write_samples


def record_baseline(run: Run, evaluated: ScheduleRun) -> None:
    _keep_samples(run, evaluated)
    run.directory.copies.keep(0, None)
    run.directory.record_metadata(baseline=_held_out_metrics(evaluated))


def record_episode(run: Run, trained: ScheduleRun, evaluated: ScheduleRun | None) -> None:
    """An episode's line is written last, and once: with it, the episode counts as done."""
    phases = [phase for phase in (trained, evaluated) if phase and phase.steps]
    for phase in phases:
        _keep_samples(run, phase)
    began, run.clock = run.clock, time.monotonic()
    metrics: dict[str, Any] = {"episode": trained.episode, **trained.metrics()}
    metrics |= _held_out_metrics(evaluated) if evaluated else {}
    steps = [record for phase in phases for record in phase.records]
    metrics |= {
        "seconds": run.clock - began,
        **throughput(run.plan, steps, run.clock - began, run.worker_state.slot_flops),
    }
    run.directory.metrics.append(metrics)
    run.history[trained.episode] = durable.finite(metrics)
    run.directory.copies.keep(trained.episode, run.history[trained.episode])
    run.observers.episode_finished(run.history[trained.episode], steps)


def export_model(run: Run) -> None:
    if run.plan.phases["export"]:
        temporary = run.directory.path / f"export.{time.time_ns()}{durable.TEMPORARY}"
        durable.make_folder(temporary)
        try:
            run.perform("export", run.last_episode, folder=temporary)
            replace_export(run.directory, temporary)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


def record_the_end(run: Run) -> None:
    run.directory.clear_leftovers()  # a worker that was lost may have written on for a while
    run.directory.repair()  # of what was damaged while it ran
    run.directory.record_metadata(finished=run.last_episode)


def _held_out_metrics(evaluated: ScheduleRun) -> dict[str, float]:
    return {f"eval_{name}": value for name, value in evaluated.metrics().items()}


def _keep_samples(run: Run, phase: ScheduleRun) -> None:
    run.directory.require_still_there()
    write_samples(run.directory.path, phase.name, phase.episode, phase.batch(), run.config.report.samples_per_episode)
