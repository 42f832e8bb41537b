"""A run enters the loop again after a rollback, and after lost workers, where the survivors keep what they hold."""

import logging
from collections.abc import Callable
from contextlib import suppress

from flows.cluster.calls import Waiter
from flows.health.way_back import way_back
from flows.plan.steps import TransferStep
from flows.plan.types import Placed
from flows.process.errors import Halted, NotFinite, RunFailed, WorkerLost
from flows.runtime.inputs import ResolvedRun
from flows.runtime.loop import Loop
from flows.runtime.monitor import LearningCollapsed
from flows.runtime.rollback import rolled_back
from flows.runtime.steps.context import Resources
from stages.worker.worker import Worker

log = logging.getLogger("rota")


def train_with_rollbacks(run: ResolvedRun, enter: Callable[[ResolvedRun], Loop]) -> None:
    """Train in the loop that `enter` makes of `run`, and in a new one after each rollback."""
    while True:
        loop = enter(run)
        try:
            return train_with_recovery(loop)
        except LearningCollapsed as ended:
            collapse = ended.finding
        except NotFinite as error:
            collapse = loop.monitor.diverged()
            if run.config.health.on_collapse != "rollback":
                raise RunFailed(f"{error}\n{way_back(run.directory, run.config, collapse)}".strip()) from None
        with suppress(WorkerLost, Halted):  # then the checkpoint is abandoned, and the journal stands in for it
            loop.checkpointer.wait()
        run = rolled_back(run, collapse)
        loop.resources.workers.stop(run.plan.placement.worker_groups)  # only a new worker has the first weights
        loop.resources.workers.halt.clear()  # a step that failed has set it
        while run.turns and run.turns.paused:
            run.turns.paused.pop().close()
        loop.schedules.observer.went_back(run.metadata.rollbacks[-1].to)


def train_with_recovery(loop: Loop) -> None:
    """Enter the loop again after each loss of workers, a bounded number of times for any one episode."""
    restarts, furthest, lost = 0, loop.episode, None
    while True:
        try:
            if lost:
                _clean_up_after(lost, loop)
            return loop.train()
        except Exception as error:
            loop.resources.directory.require_still_there()  # its removal shows as any of many errors
            if not isinstance(error, WorkerLost):
                raise
            lost = error
        if loop.episode > furthest:
            restarts, furthest = 0, loop.episode
        restarts += 1
        limit = loop.resources.config.runtime.max_restarts
        if restarts > limit:
            raise RunFailed(f"{lost}\nGave up after {limit} restarts in one episode (runtime.max_restarts).") from lost
        log.warning("%s\nRestarting what was lost (%d of %d).", lost, restarts, limit)


def _clean_up_after(lost: WorkerLost, loop: Loop) -> None:
    resources, placement = loop.resources, loop.resources.plan.placement
    groups = lost.worker_groups | resources.workers.dead_groups()
    # A lagging receiver's weights can be had again only by taking its trainer through those episodes.
    gone = [placed for name, placed in placement.models.items() if placed.worker_group in groups or name in lost.models]
    groups |= {placement.source_of(placed).worker_group for placed in gone if _held_older_weights(placed, loop)}
    resources.workers.stop(groups)
    resources.state.forget(groups, lost.models)
    try:
        loop.checkpointer.wait()  # the checkpoint to restore from may be the one that is being written
    except WorkerLost as loss:
        log.warning("A checkpoint was abandoned: %s", loss)
    _close_broken_channels(resources)
    _empty_the_slots(resources)


def _held_older_weights(lost: Placed, loop: Loop) -> bool:
    """Return whether the lost model held older weights than its trainer has now, and still needs them."""
    policy, versions = lost.spec.sync_policy, loop.resources.state.versions
    is_overtaken = policy.staleness > 0 and versions.get(str(lost.spec.source), 0) >= loop.episode
    return policy.is_checkpointed or (is_overtaken and loop.rollouts.is_behind(loop.episode))


def _close_broken_channels(resources: Resources) -> None:
    timeout_s = resources.config.runtime.step_timeout_s
    waiter = Waiter(resources.workers, "closing the connections to lost workers", timeout_s)
    while resources.state.broken_channels:
        group, address, was_sender = resources.state.broken_channels.pop()
        model = resources.plan.placement.worker_groups[group].models[0]
        ranks = range(1 if was_sender else resources.plan.models[model].ranks)
        waiter.all([resources.submit(model, rank, Worker.close_channel, address, was_sender) for rank in ranks])


def _empty_the_slots(resources: Resources) -> None:
    """Offload the survivors, which stopped in mid-episode, since the `start` schedule expects empty slots."""
    waiter = Waiter(resources.workers, "making room for a restart", resources.config.runtime.step_timeout_s)
    transfers = [step for steps in resources.plan.phases.values() for step in steps if isinstance(step, TransferStep)]
    moved = {(step.model, part) for step in transfers for part in step.parts}
    for name in sorted(resources.state.loaded):
        if parts := [part for part in resources.plan.models[name].spec.parts if (name, part) in moved]:
            resources.state.offloaded(name, parts)
            waiter.all(resources.submit_to_all(name, Worker.offload, parts, lane="transfer"))
