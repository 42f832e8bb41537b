"""The steps that load, move, copy and store weights. Each may be repeated: it looks at the worker state first."""

import logging
import shutil
import time

from flows.process.errors import RunFailed
from flows.runtime.steps.context import Turn
from flows.store import durable
from flows.store.checkpoints import Manifest

log = logging.getLogger("rota")


def load(turn: Turn) -> None:
    name, worker_state = str(turn.step.model), turn.run.worker_state
    spec = turn.run.plan.models[name].spec
    if name in worker_state.loaded:
        turn.finish(turn.to_all(name, "onload", spec.parts))
    else:
        for warning in turn.finish(turn.to_all(name, "load", turn.run.shipped_model(spec)))[0]:
            log.warning("models.%s: %s", name, warning)
        worker_state.loaded.add(name)
    if spec.kind != "callable" and not worker_state.slot_flops:
        stated = turn.run.config.cluster.peak_tflops
        worker_state.slot_flops = stated * 1e12 if stated else turn.finish([turn.submit(name, 0, "measure_flops")])[0]


def restore(turn: Turn) -> None:
    name, run = str(turn.step.model), turn.run
    if name in run.worker_state.versions:
        return
    checkpoint = run.directory.checkpoints.newest_whole()
    if checkpoint and name in checkpoint.versions:
        _restore_from(turn, name, checkpoint)
        run.worker_state.restored(name, checkpoint.versions[name])
    elif run.plan.models[name].spec.kind == "trainer":
        run.worker_state.restored(name, 0)


def transfer(turn: Turn) -> None:
    name, step = str(turn.step.model), turn.step
    if step.kind == "offload":
        turn.run.worker_state.offloaded(name, step.parts)
    turn.finish(turn.to_all(name, step.kind, step.parts, lane="transfer"))


def sync(turn: Turn) -> None:
    name, source, versions = str(turn.step.model), str(turn.step.source), turn.run.worker_state.versions
    episode, frequency = turn.phase.episode, turn.run.plan.models[name].spec.settings.sync_frequency
    due = (episode % frequency == 0 or turn.phase.name == "eval") and versions[source] == episode
    if name in versions and not (due and versions[name] < episode):
        turn.metadata["skipped"] = True
        return
    versions.pop(name, None)  # a sync that fails halfway leaves no version at all
    if turn.step.transport == "broadcast":
        _broadcast(turn, name, source)
    elif turn.step.transport == "disk":
        _through_disk(turn, name, source)
    else:
        turn.finish(turn.to_all(name, "take_from", source))
    versions[name] = versions[source]


def set_aside(turn: Turn) -> None:
    """Before a lagging generator takes the newest weights for an evaluation."""
    name, worker_state = str(turn.step.model), turn.run.worker_state
    if name in worker_state.set_aside or worker_state.versions[name] == turn.phase.episode:
        turn.metadata["skipped"] = True
        return
    folder = turn.run.directory.path / f"sync.{name}.own{durable.TEMPORARY}"
    shutil.rmtree(folder, ignore_errors=True)  # of a worker that was lost
    turn.finish(turn.to_all(name, "set_aside", folder))
    worker_state.set_aside[name] = worker_state.versions[name], folder


def put_back(turn: Turn) -> None:
    """After it, so that training samples with the same weights whether or not there was an evaluation."""
    name, worker_state = str(turn.step.model), turn.run.worker_state
    if name not in worker_state.set_aside:
        turn.metadata["skipped"] = True
        return
    version, folder = worker_state.set_aside[name]
    del worker_state.versions[name]
    turn.finish(turn.to_all(name, "put_back", folder, version))
    worker_state.versions[name] = version
    del worker_state.set_aside[name]
    shutil.rmtree(folder, ignore_errors=True)


def save(turn: Turn) -> None:
    """Only the snapshot. `flows/runtime/checkpointing.py` has it written while the next episode runs."""
    assert turn.phase.folder
    turn.finish(turn.to_all(str(turn.step.model), "snapshot", turn.phase.folder / str(turn.step.model)))


def rewind(turn: Turn) -> None:
    """Takes a trainer back to the best checkpoint, for the export."""
    name, run = str(turn.step.model), turn.run
    best, problem = run.directory.checkpoints.best(), run.directory.checkpoints.why_not_the_best()
    if problem or not best:
        raise RunFailed(f"The best checkpoint cannot be exported: {problem}. Resume with runtime.export_best=false.")
    log.info("Exporting the best checkpoint, that of episode %d.", best.episode)
    del run.worker_state.versions[name]  # after a loss, it must be restored like a new worker
    _restore_from(turn, name, best)


def export(turn: Turn) -> None:
    turn.finish(turn.to_all(str(turn.step.model), "export", turn.phase.folder))


def _restore_from(turn: Turn, name: str, checkpoint: Manifest) -> None:
    folder = turn.run.directory.checkpoints.path(checkpoint.episode) / name
    turn.finish(turn.to_all(name, "restore", folder, checkpoint.versions[name]))


def _broadcast(turn: Turn, name: str, source: str) -> None:
    run = turn.run
    receiver, trainer = run.plan.models[name], run.plan.models[source]
    worker_groups = trainer.worker_group, receiver.worker_group
    if worker_groups not in run.worker_state.channels:
        (run.worker_state.channels[worker_groups],) = turn.finish(
            [turn.submit(source, 0, "open_store", run.workers.host(trainer.worker_group, 0))]
        )
    # NCCL refuses two ranks on one GPU.
    device = "cpu" if (trainer.pool, trainer.slots[0]) in receiver.places else run.plan.hardware.device
    channel = run.worker_state.channels[worker_groups], 1 + receiver.ranks, device
    turn.finish(
        turn.to_all(source, "send", *channel)
        + turn.to_all(name, "receive", *channel, run.worker_state.versions[source])
    )


def _through_disk(turn: Turn, name: str, source: str) -> None:
    folder = turn.run.directory.path / f"sync.{name}.{time.time_ns()}{durable.TEMPORARY}"
    try:
        turn.finish(turn.to_all(source, "write_weights", folder))
        turn.finish(turn.to_all(name, "read_weights", folder, turn.run.worker_state.versions[source]))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
