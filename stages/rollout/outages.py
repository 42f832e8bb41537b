"""This module waits for a server that a rollout needs, and finds out whether the policy's own call is what fails."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from stages.chat.trajectory import Trajectory
from stages.processes.failures import Diagnosis, OutageReminder, back_off_s, shortened
from stages.rollout.processes import NOT_STARTED, UserCode

DOUBTS_TO_BLAME = 2  # a call is the policy's fault once it has failed this often while other calls worked
TRIES_FOR_A_START = 3
RESTARTS_AT_ONCE = 2  # after lost nodes. A rollout that meets more may be their cause, and waits as in any outage


class Away(Exception):
    """A part of the user's code cannot reach its server. `place` is the same if the same call fails again."""

    def __init__(self, part: str, reason: str, trouble: Diagnosis, place: int = 0) -> None:
        super().__init__(shortened(reason, 500))
        self.part, self.trouble, self.place = part, trouble, place


class NodeLost(Away):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"the node {name}", f"The node is lost: {reason}.", NOT_STARTED)


class StayedAway(Exception):
    """An outage has lasted longer than `rollout.outage_wait_s`."""


class Outages:
    """`Outages` runs one step's rollouts through outages. `attempt(task, patience)` runs one from its beginning."""

    def __init__(self, code: UserCode, attempt: Callable[[Any, "Patience"], Awaitable[Trajectory]]) -> None:
        self.settings, self._controls, self._attempt = code.settings, code.controls, attempt
        self.worked_at: dict[str, float] = defaultdict(float)  # by part
        self.finished_at = self.failed_at = 0.0
        self.reminder = OutageReminder("rollout.outage_wait_s")
        self._probing, self._controlling = asyncio.Lock(), asyncio.Lock()

    @property
    def is_waiting(self) -> bool:
        return self.failed_at > self.finished_at

    async def run(self, task: Any) -> Trajectory:
        """Return the task's rollout, or raise `StayedAway`."""
        patience, starts = Patience(self), 0
        while True:
            try:
                trajectory = await self._attempt_in_turn(task, patience)
            except Away as away:
                patience.lost_nodes += isinstance(away, NodeLost)
                if not isinstance(away, NodeLost) or patience.lost_nodes > RESTARTS_AT_ONCE:
                    await patience.wait(away)
                continue
            starts += 1
            # The policy has no part in a failure before its first turn, so one by chance must not count.
            if trajectory.turns or starts == TRIES_FOR_A_START:
                break
        self.finished_at = time.monotonic()
        self._controls |= dict.fromkeys(patience.working_parts, task)
        return trajectory

    async def has_worked(self, part: str, since: float) -> bool:
        """Return whether `part` has worked since then. If no rollout shows it, an earlier one is run as a control."""
        async with self._controlling:
            if self.worked_at[part] <= since and part in self._controls:
                with suppress(Away):
                    await self._attempt(self._controls[part], Patience(self, is_a_control=True))
        return self.worked_at[part] > since

    async def _attempt_in_turn(self, task: Any, patience: "Patience") -> Trajectory:
        """Restart one rollout at a time while an outage lasts, since each repeats its calls' side effects."""
        if patience.failed_at > self.finished_at:
            async with self._probing:
                if patience.failed_at > self.finished_at:
                    trajectory = await self._attempt(task, patience)
                    self.finished_at = time.monotonic()
                    return trajectory
        return await self._attempt(task, patience)


class Patience:
    """`Patience` tracks the outages that one task has met, over all its attempts."""

    def __init__(self, outages: Outages, is_a_control: bool = False) -> None:
        self._outages, self.is_a_control = outages, is_a_control
        self.working_parts: set[str] = set()
        self.lost_nodes = 0
        self.failed_at = self._first_failed_at = 0.0
        self._failures: Counter[int] = Counter()  # both counters are keyed by `Away.place`
        self._doubts: Counter[int] = Counter()

    def worked(self, part: str) -> None:
        self.working_parts.add(part)
        self._outages.worked_at[part] = time.monotonic()

    def recovered(self) -> None:
        """Note that a call which had failed was answered, so that a later outage gets the whole time limit."""
        self._first_failed_at = 0.0

    def is_the_policys(self, away: Away) -> bool:
        return away.trouble.cause == "unclear" and self._doubts[away.place] >= DOUBTS_TO_BLAME

    async def wait(self, away: Away) -> None:
        """Pause before the next try. The time limit starts anew whenever another rollout ends."""
        if self.is_a_control:
            raise away
        outages, limit_s = self._outages, self._outages.settings.outage_wait_s
        self.failed_at = outages.failed_at = time.monotonic()
        self._first_failed_at = self._first_failed_at or self.failed_at
        left_s = max(self._first_failed_at, outages.finished_at) + limit_s - self.failed_at
        pause_s = back_off_s(self._failures[away.place], away.trouble.retry_after_s)
        self._failures[away.place] += 1
        if left_s > 0:
            outages.reminder.remind(f"In a rollout, {away.part} has no answer", away, left_s)
            await asyncio.sleep(min(pause_s, left_s))
        if away.trouble.cause == "unclear" and await outages.has_worked(away.part, since=self.failed_at):
            self._doubts[away.place] += 1
            if self._doubts.total() <= 4 * DOUBTS_TO_BLAME:  # a rollout that differs each time must not go on for ever
                return
        if left_s <= 0:
            raise StayedAway(
                f"{away.part} had no answer for {limit_s:g} s (rollout.outage_wait_s).\n{away}\n"
                "No rollout counts as failed for this, and a resume runs those that are missing.\n"
                "If the policy's call is the cause, catch the error in your code."
            )
