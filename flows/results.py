"""What a run leaves for its user: metrics, samples and the exported model."""

import shutil
import time
from typing import Any

from flows.report.throughput import throughput
from flows.run import Run
from flows.steps.phase import Phase
from flows.store import durable
from flows.store.exported import replace_export
from flows.store.samples import write_samples


def record_baseline(run: Run, evaluated: Phase) -> None:
    _keep_samples(run, evaluated)
    run.directory.copies.keep(0, None)
    run.directory.record_facts(baseline=_held_out_metrics(evaluated))


def record_episode(run: Run, trained: Phase, evaluated: Phase | None) -> None:
    """An episode's line is written last, and once: with it, the episode counts as done."""
    phases = [phase for phase in (trained, evaluated) if phase and phase.steps]
    for phase in phases:
        _keep_samples(run, phase)
    began, run.clock = run.clock, time.monotonic()
    metrics: dict[str, Any] = {"episode": trained.episode, **trained.metrics()}
    metrics |= _held_out_metrics(evaluated) if evaluated else {}
    steps = [record for phase in phases for record in phase.records]
    metrics |= {"seconds": run.clock - began, **throughput(run.plan, steps, run.clock - began, run.ledger.slot_flops)}
    run.directory.metrics.append(metrics)
    run.history[trained.episode] = durable.finite(metrics)
    run.directory.copies.keep(trained.episode, run.history[trained.episode])
    run.observers.episode_finished(run.history[trained.episode], steps)


def export_model(run: Run) -> None:
    if run.plan.phases["export"]:
        aside = run.directory.path / f"export.{time.time_ns()}{durable.ASIDE}"
        durable.make_folder(aside)
        try:
            run.perform("export", run.last_episode, folder=aside)
            replace_export(run.directory, aside)
        finally:
            shutil.rmtree(aside, ignore_errors=True)


def record_the_end(run: Run) -> None:
    run.directory.clear_leftovers()  # a worker that was lost may have written on for a while
    run.directory.repair()  # of what was damaged while it ran
    run.directory.record_facts(finished=run.last_episode)


def _held_out_metrics(evaluated: Phase) -> dict[str, float]:
    return {f"eval_{name}": value for name, value in evaluated.metrics().items()}


def _keep_samples(run: Run, phase: Phase) -> None:
    run.directory.require_still_there()
    write_samples(run.directory.path, phase.name, phase.episode, phase.batch(), run.config.report.samples_per_episode)
