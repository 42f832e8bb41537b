"""From each kind of step in `flows/plan/steps.py` to the function that does it."""

from collections.abc import Callable
from typing import assert_never

from flows.plan.steps import DriverStep, ModelStep, ModelStepKind, RunStep, Step, SyncStep, TransferStep
from flows.runtime.steps import models, stages, sync
from flows.runtime.steps.context import StepContext

MODEL_STEPS: dict[ModelStepKind, Callable[[StepContext, str], None]] = {
    "load": models.load,
    "restore": models.restore,
    "save": models.save,
    "rewind": models.rewind,
    "export": models.export,
    "set_aside": sync.set_aside,
    "put_back": sync.put_back,
}


def perform(context: StepContext, step: Step) -> None:
    match step:
        case DriverStep() | RunStep():
            stages.run_stage(context, step)
        case TransferStep():
            models.transfer(context, step)
        case SyncStep():
            sync.sync(context, step)
        case ModelStep():
            MODEL_STEPS[step.kind](context, step.model)
        case _:
            assert_never(step)
