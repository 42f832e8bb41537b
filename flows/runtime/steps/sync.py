"""These steps give a receiver other weights. `SyncPolicy` says when, and the plan says by which transport."""

import shutil
import time

from flows.plan.steps import SyncStep
from flows.runtime.steps.context import StepContext
from flows.store import durable
from stages.worker.worker import Worker


def sync(context: StepContext, step: SyncStep) -> None:
    versions, version = context.resources.state.versions, context.episode
    policy = context.resources.plan.models[step.model].spec.sync_policy
    is_due = policy.is_due(context.schedule, version) and versions[step.source] == version
    if step.model in versions and not (is_due and versions[step.model] < version):
        context.notes["skipped"] = True
        return
    versions.pop(step.model, None)  # a sync that fails halfway leaves no version at all
    if step.transport == "broadcast":
        _broadcast(context, step)
    elif step.transport == "disk":
        _through_disk(context, step)
    else:
        context.call_all(step.model, Worker.take_from, step.source)
    versions[step.model] = versions[step.source]


def set_aside(context: StepContext, model: str) -> None:
    """Store a lagging generator's own weights, before it takes the newest ones for an evaluation."""
    state = context.resources.state
    if model in state.set_aside or state.versions[model] == context.episode:
        context.notes["skipped"] = True
        return
    folder = context.resources.directory.path / f"sync.{model}.own{durable.TEMPORARY}"
    shutil.rmtree(folder, ignore_errors=True)  # of a worker that was lost
    context.call_all(model, Worker.set_aside, folder)
    state.set_aside[model] = state.versions[model], folder


def put_back(context: StepContext, model: str) -> None:
    """Undo `set_aside`, so that training samples with the same weights whether or not there was an evaluation."""
    state = context.resources.state
    if model not in state.set_aside:
        context.notes["skipped"] = True
        return
    version, folder = state.set_aside[model]
    del state.versions[model]
    context.call_all(model, Worker.put_back, folder, version)
    state.versions[model] = version
    del state.set_aside[model]
    shutil.rmtree(folder, ignore_errors=True)


def _broadcast(context: StepContext, step: SyncStep) -> None:
    resources, state = context.resources, context.resources.state
    receiver, trainer = resources.plan.models[step.model], resources.plan.models[step.source]
    ends = trainer.worker_group, receiver.worker_group
    if ends not in state.channels:
        host = resources.workers.host(trainer.worker_group, 0)
        (state.channels[ends],) = context.wait([resources.submit(step.source, 0, Worker.open_store, host)])
    # NCCL refuses two ranks on one GPU.
    device = "cpu" if (trainer.pool, trainer.slots[0]) in receiver.places else resources.plan.hardware.device
    channel = state.channels[ends], 1 + receiver.ranks, device
    sending = resources.submit_to_all(step.source, Worker.send, *channel, receiver.spec.adapters is not None)
    receiving = resources.submit_to_all(step.model, Worker.receive, *channel, state.versions[step.source])
    context.wait(sending + receiving)


def _through_disk(context: StepContext, step: SyncStep) -> None:
    folder = context.resources.directory.path / f"sync.{step.model}.{time.time_ns()}{durable.TEMPORARY}"
    adapters_only = context.resources.plan.models[step.model].spec.adapters is not None
    try:
        context.call_all(step.source, Worker.write_weights, folder, adapters_only)
        context.call_all(step.model, Worker.read_weights, folder, context.resources.state.versions[step.source])
    finally:
        shutil.rmtree(folder, ignore_errors=True)
