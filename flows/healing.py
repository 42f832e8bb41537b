"""Healing in flight. It is a resume in which the survivors keep what they hold."""

import logging
from collections.abc import Callable

from flows.cluster.calls import Waiter
from flows.errors import Lost, RunFailed
from flows.plan.work import lags
from flows.run import Run

log = logging.getLogger("rota")


def with_healing(run: Run, attempt: Callable[[Run], None]) -> None:
    """Calls `attempt` again after each loss of workers, a bounded number of times for any one episode."""
    restarts, furthest, lost = 0, run.episode, None
    while True:
        try:
            if lost:
                _clear_away(run, lost)
            return attempt(run)
        except Exception as error:
            run.directory.require_still_there()  # its removal shows as any of many errors
            if not isinstance(error, Lost):
                raise
            lost = error
        if run.episode > furthest:
            restarts, furthest = 0, run.episode
        restarts += 1
        limit = run.config.runtime.max_restarts
        if restarts > limit:
            raise RunFailed(f"{lost}\nGave up after {limit} restarts in one episode (runtime.max_restarts).") from lost
        log.warning("%s\nRestarting what was lost (%d of %d).", lost, restarts, limit)


def _clear_away(run: Run, lost: Lost) -> None:
    models = run.plan.models
    teams = lost.teams | run.crew.dead_teams()
    # A lagging receiver's weights can be had again only by taking its trainer through those episodes.
    teams |= {
        models[str(placed.spec.source)].team for placed in models.values() if placed.team in teams and lags(placed)
    }
    run.crew.dismiss(teams)
    run.ledger.forget(teams, lost.models)
    try:
        run.saver.wait()  # the checkpoint to restore from may be the one that is being written
    except Lost as loss:
        log.warning("A checkpoint was abandoned: %s", loss)
    _close_broken_channels(run)
    _empty_the_slots(run)


def _close_broken_channels(run: Run) -> None:
    waiter = Waiter(run.crew, "closing the connections to lost workers", run.config.runtime.step_timeout_s)
    while run.ledger.broken_channels:
        team, address, was_sender = run.ledger.broken_channels.pop()
        placed = next(placed for placed in run.plan.models.values() if placed.team == team)
        ranks = range(1 if was_sender else placed.ranks)
        args = ("close_channel", placed.spec.name, address, was_sender)
        waiter.all([run.crew.submit(team, rank, "compute", *args) for rank in ranks])


def _empty_the_slots(run: Run) -> None:
    """The `start` schedule expects empty slots, and the survivors stopped in the middle of an episode."""
    waiter = Waiter(run.crew, "making room for a restart", run.config.runtime.step_timeout_s)
    for name in sorted(run.ledger.loaded):
        placed = run.plan.models[name]
        steps = [step for steps in run.plan.phases.values() for step in steps if step.model == name]
        parts = [part for part in placed.spec.parts if any(part in step.parts for step in steps)]
        if parts:
            run.ledger.offloaded(name, parts)
            waiter.all(
                [run.crew.submit(placed.team, rank, "transfer", "offload", name, parts) for rank in range(placed.ranks)]
            )
