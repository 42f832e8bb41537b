"""This module dispatches each step, and loads, moves and stores models. Any of these steps may be repeated."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import assert_never

from flows.plan.steps import DriverStep, ModelStep, ModelStepKind, RunStep, Step, SyncStep, TransferStep
from flows.process.errors import RunFailed
from flows.runtime.steps import stages, sync
from flows.runtime.steps.context import StepContext
from flows.store.best import no_checkpoint_beats_the_start
from flows.store.checkpoints import Manifest
from stages.worker.worker import Worker

log = logging.getLogger("rota")


def perform(context: StepContext, step: Step) -> None:
    match step:
        case DriverStep() | RunStep():
            stages.run_stage(context, step)
        case TransferStep():
            transfer(context, step)
        case SyncStep():
            sync.sync(context, step)
        case ModelStep():
            MODEL_STEPS[step.kind](context, step.model)
        case _:
            assert_never(step)


def load(context: StepContext, model: str) -> None:
    resources, state = context.resources, context.resources.state
    spec = resources.plan.models[model].spec
    if model in state.loaded:
        context.call_all(model, Worker.onload, spec.parts)
    else:
        function = spec.settings.function
        shipped = replace(spec.settings, function=resources.code.get(function or "", function))
        for_workers = replace(spec, settings=shipped, seed_name=resources.seed_names.get(model, ""))
        for warning in context.call_all(model, Worker.load, for_workers)[0]:
            log.warning("models.%s: %s", model, warning)
        state.loaded.add(model)
    if not spec.is_callable and not state.slot_flops:
        if stated := resources.config.cluster.peak_tflops:
            state.slot_flops = stated * 1e12
        else:
            (state.slot_flops,) = context.wait([resources.submit(model, 0, Worker.measure_flops)])


def restore(context: StepContext, model: str) -> None:
    resources = context.resources
    if model in resources.state.versions:
        return
    checkpoint = resources.directory.checkpoints.newest_whole()
    if checkpoint and model in checkpoint.versions:
        _restore_from(context, model, checkpoint)
        resources.state.restored(model, checkpoint.versions[model])
    elif resources.plan.models[model].spec.trains:
        resources.state.restored(model, 0)


def transfer(context: StepContext, step: TransferStep) -> None:
    if step.kind == "onload":
        context.call_all(step.model, Worker.onload, step.parts, lane="transfer")
    else:
        context.resources.state.offloaded(step.model, step.parts)
        context.call_all(step.model, Worker.offload, step.parts, lane="transfer")


def save(context: StepContext, model: str) -> None:
    """Take only the snapshot. The `Checkpointer` has it written while the next episode runs."""
    assert context.folder
    context.call_all(model, Worker.snapshot, context.folder / model)


def rewind(context: StepContext, model: str) -> None:
    """Take a trainer back to the best checkpoint, for the export."""
    checkpoints = context.resources.directory.checkpoints
    best, problem = checkpoints.best(), checkpoints.why_not_the_best()
    if problem or not best:
        raise RunFailed(f"The best checkpoint cannot be exported: {problem}. Resume with runtime.export_best=false.")
    if unbeaten := _start_is_best(context):
        log.warning("%s So export/ holds the model as it was before training.", unbeaten)
        return
    log.info("Exporting the best checkpoint, that of episode %d.", best.episode)
    del context.resources.state.versions[model]  # after a loss, it must be restored like a new worker
    _restore_from(context, model, best)


def export(context: StepContext, model: str) -> None:
    assert context.folder
    if _start_is_best(context):
        context.wait([context.resources.submit(model, 0, Worker.export_the_start, context.folder)])
    else:
        context.call_all(model, Worker.export, context.folder)


def _start_is_best(context: StepContext) -> str:
    config, directory = context.resources.config, context.resources.directory
    return no_checkpoint_beats_the_start(directory, config.workflow.best) if config.runtime.export_best else ""


def _restore_from(context: StepContext, model: str, checkpoint: Manifest) -> None:
    folder = context.resources.directory.checkpoints.path(checkpoint.episode) / model
    context.call_all(model, Worker.restore, folder, checkpoint.versions[model])


MODEL_STEPS: dict[ModelStepKind, Callable[[StepContext, str], None]] = {
    "load": load,
    "restore": restore,
    "save": save,
    "rewind": rewind,
    "export": export,
    "set_aside": sync.set_aside,
    "put_back": sync.put_back,
}
