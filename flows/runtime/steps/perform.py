"""Does one planned step, and records it."""

from collections.abc import Callable

from conf.secrets import scrub
from flows.plan.types import Step, StepKind
from flows.process.errors import RunFailed, WorkerLost
from flows.runtime.steps import weights
from flows.runtime.steps.context import ScheduleRun, Turn
from flows.runtime.steps.stage import run_stage

ACTIONS: dict[StepKind, Callable[[Turn], None]] = {
    "load": weights.load,
    "restore": weights.restore,
    "onload": weights.transfer,
    "offload": weights.transfer,
    "run": run_stage,
    "sync": weights.sync,
    "set_aside": weights.set_aside,
    "put_back": weights.put_back,
    "save": weights.save,
    "rewind": weights.rewind,
    "export": weights.export,
}


def perform(phase: ScheduleRun, step: Step) -> None:
    run = phase.run
    try:
        run.directory.require_still_there()
        run.observers.step_started(phase.title(step))
        turn = Turn(phase, step)
        ACTIONS[step.kind](turn)
        record = turn.record()
        run.directory.steps.append(record)
        phase.records.append(record)
    except BaseException as error:
        if isinstance(error, WorkerLost | RunFailed):
            note = phase.data_note if step.kind == "run" and isinstance(error, RunFailed) else ""
            error.args = (scrub(f"{error}{note}", run.config),)
        phase.errors.append(error)
        raise
