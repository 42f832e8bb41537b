"""Healing in flight. It is a resume in which the survivors keep what they hold."""

import logging
from collections.abc import Callable

from flows.cluster.calls import Waiter
from flows.plan.work import lags
from flows.process.errors import RunFailed, WorkerLost
from flows.runtime.run import Run

log = logging.getLogger("rota")


def with_recovery(run: Run, attempt: Callable[[Run], None]) -> None:
    """Calls `attempt` again after each loss of workers, a bounded number of times for any one episode."""
    restarts, furthest, lost = 0, run.episode, None
    while True:
        try:
            if lost:
                _clear_away(run, lost)
            return attempt(run)
        except Exception as error:
            run.directory.require_still_there()  # its removal shows as any of many errors
            if not isinstance(error, WorkerLost):
                raise
            lost = error
        if run.episode > furthest:
            restarts, furthest = 0, run.episode
        restarts += 1
        limit = run.config.runtime.max_restarts
        if restarts > limit:
            raise RunFailed(f"{lost}\nGave up after {limit} restarts in one episode (runtime.max_restarts).") from lost
        log.warning("%s\nRestarting what was lost (%d of %d).", lost, restarts, limit)


def _clear_away(run: Run, lost: WorkerLost) -> None:
    models = run.plan.models
    worker_groups = lost.worker_groups | run.workers.dead_groups()
    # A lagging receiver's weights can be had again only by taking its trainer through those episodes.
    worker_groups |= {
        models[str(placed.spec.source)].worker_group
        for placed in models.values()
        if placed.worker_group in worker_groups and lags(placed)
    }
    run.workers.stop(worker_groups)
    run.worker_state.forget(worker_groups, lost.models)
    try:
        run.checkpointer.wait()  # the checkpoint to restore from may be the one that is being written
    except WorkerLost as loss:
        log.warning("A checkpoint was abandoned: %s", loss)
    _close_broken_channels(run)
    _empty_the_slots(run)


def _close_broken_channels(run: Run) -> None:
    waiter = Waiter(run.workers, "closing the connections to lost workers", run.config.runtime.step_timeout_s)
    while run.worker_state.broken_channels:
        worker_group, address, was_sender = run.worker_state.broken_channels.pop()
        placed = next(placed for placed in run.plan.models.values() if placed.worker_group == worker_group)
        ranks = range(1 if was_sender else placed.ranks)
        args = ("close_channel", placed.spec.name, address, was_sender)
        waiter.all([run.workers.submit(worker_group, rank, "compute", *args) for rank in ranks])


def _empty_the_slots(run: Run) -> None:
    """The `start` schedule expects empty slots, and the survivors stopped in the middle of an episode."""
    waiter = Waiter(run.workers, "making room for a restart", run.config.runtime.step_timeout_s)
    for name in sorted(run.worker_state.loaded):
        placed = run.plan.models[name]
        steps = [step for steps in run.plan.phases.values() for step in steps if step.model == name]
        parts = [part for part in placed.spec.parts if any(part in step.parts for step in steps)]
        if parts:
            run.worker_state.offloaded(name, parts)
            waiter.all(
                [
                    run.workers.submit(placed.worker_group, rank, "transfer", "offload", name, parts)
                    for rank in range(placed.ranks)
                ]
            )
