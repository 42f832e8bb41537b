"""A `RolloutPool` holds the rollouts in progress, with the endpoint that they run on."""

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from conf.schema import Config
from conf.tasks import each_task
from flows.runtime.inputs import MultiTurn
from stages.chat.trajectory import Trajectory
from stages.data.tokenizer import Tokenizer
from stages.images.store import ImageStore
from stages.processes.relay import cancel
from stages.rollout.adapters import RolloutDriver, RolloutTask
from stages.rollout.conversation import Conversation, TurnRules
from stages.rollout.endpoint import AgentEndpoint
from stages.rollout.outages import Away, Outages, Patience
from stages.rollout.processes import NOT_STARTED, UserCode
from stages.rollout.queues import RequestQueue, TokenBudget
from stages.rollout.seats import Place, Seat
from stages.rollout.single_turn import single_turn

_TOKENIZING = ThreadPoolExecutor(1, thread_name_prefix="tokenizing")  # apart, so that no replica waits behind it


@dataclass(frozen=True)
class _InProgress:
    result: asyncio.Task[Trajectory]
    budget: TokenBudget


class RolloutPool:
    """A `RolloutPool` samples each response in one turn. With partial rollouts, it lasts from round to round."""

    def __init__(self, tokenizer: Tokenizer, rules: TurnRules) -> None:
        self._tokenizer, self._rules = tokenizer, rules
        self._in_progress: dict[int, _InProgress] = {}  # by the task's seed
        self.queues: list[RequestQueue] = []  # one for each replica, during a round

    @property
    def has_work(self) -> bool:
        return bool(self._in_progress)

    async def end(self) -> None:
        """End the rollouts that are left, with their processes."""
        await cancel([rollout.result for rollout in self._in_progress.values()])

    async def advance(self, task: RolloutTask, replica: int, tokens: int | None) -> Trajectory | None:
        """Begin a rollout or go on with it. Return None if it has sampled `tokens` more, and is paused."""
        allowance = self.queues[replica], tokens or math.inf
        if task.seed in self._in_progress:
            self._in_progress[task.seed].budget.renew(*allowance)
        else:
            result = asyncio.create_task(self._run(task))
            self._in_progress[task.seed] = _InProgress(result, TokenBudget(*allowance))
        rollout = self._in_progress[task.seed]
        paused = asyncio.create_task(rollout.budget.is_spent.wait())
        await asyncio.wait([rollout.result, paused], return_when=asyncio.FIRST_COMPLETED)
        paused.cancel()
        return self._in_progress.pop(task.seed).result.result() if rollout.result.done() else None

    async def _run(self, task: RolloutTask) -> Trajectory:
        complete = self._in_progress[task.seed].budget.complete
        return await single_turn(complete, self._with_chat, self._rules, task.prompt, task.seed, task.inputs)

    def _with_chat(self, function: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        return asyncio.get_running_loop().run_in_executor(_TOKENIZING, self._tokenizer.apply, function, *args)


class PoolWithCode(RolloutPool):
    """A `PoolWithCode` runs each rollout with the user's tools, environment or agent."""

    def __init__(
        self, code: UserCode, tokenizer: Tokenizer, rules: TurnRules, images: ImageStore | None = None
    ) -> None:
        super().__init__(tokenizer, rules)
        self._images = images
        self.code, self.outages = code, Outages(code, self._attempt)
        self.endpoint: AgentEndpoint | None = None
        self._serving: asyncio.Task[None] | None = None
        self._seats: dict[int, Seat] = {}  # by the task's seed
        self._queue_for_seats = asyncio.Lock()

    @property
    def has_work(self) -> bool:
        return bool(self._in_progress or self._serving)

    async def end(self) -> None:
        """End the rollouts, and only then the endpoint, which answers their agents meanwhile."""
        await super().end()
        await cancel([self._serving] if self._serving else [])

    async def advance(self, task: RolloutTask, replica: int, tokens: int | None) -> Trajectory | None:
        if self.code.settings.has_agent and not self.endpoint:
            self.endpoint = AgentEndpoint(self.code.settings.host, self.code.for_the_policy)
            self._serving = asyncio.create_task(self.endpoint.serve())
        if task.seed in self._seats:
            await self._seats[task.seed].resume()
        else:
            self._seats[task.seed] = Seat(self.code.places, self._queue_for_seats)
        trajectory = await super().advance(task, replica, tokens)
        if trajectory:
            del self._seats[task.seed]
        else:
            self._seats[task.seed].pause()
        return trajectory

    def driver(self, task: RolloutTask, patience: Patience, place: Place | None = None) -> RolloutDriver:
        """Return the driver of one attempt. With no `place`, it takes no seat, on any node that has the code."""
        place = place or next(iter(self.code.places.living), None)
        rollout = self._in_progress.get(task.seed)
        budget = rollout.budget if rollout else TokenBudget(self.queues[0], math.inf)  # a control has ended before
        # Others wait for the rollout that tries a server again, and one that lost its node has used up its rounds.
        if patience.failed_at or patience.lost_nodes:
            budget.left = math.inf
        conversation = Conversation(budget.complete, self._with_chat, self._rules, task.seed, task.inputs, self._images)
        return RolloutDriver(self.code, self.endpoint, conversation, task, patience, place)

    async def _run(self, task: RolloutTask) -> Trajectory:
        trajectory: Trajectory = await self.outages.run(task)
        return trajectory

    async def _attempt(self, task: RolloutTask, patience: Patience) -> Trajectory:
        if patience.is_a_control:  # the rollouts that wait for its result may have all the seats
            return await self.driver(task, patience).run()
        seat = self._seats[task.seed]
        place = await seat.take()
        if not place:
            raise Away("the cluster", "No node that takes rollouts is left.", NOT_STARTED)
        try:
            return await self.driver(task, patience, place).run()
        finally:
            seat.leave()


class TaskPools:
    """`TaskPools` holds a pool for each task, all on one event loop, which stands still between two rounds."""

    def __init__(self, turns: MultiTurn, config: Config, phase: str, positions: float) -> None:
        self._runner = asyncio.Runner()
        self.of_task: dict[str, RolloutPool] = {}
        settings, images = each_task(config), ImageStore.of_run(config) if config.has_images else None
        for task, tokenizer in turns.tokenizers.items():
            rules, code = TurnRules.of(settings[task], phase, positions), turns.codes.get(task)
            self.of_task[task] = PoolWithCode(code, tokenizer, rules, images) if code else RolloutPool(tokenizer, rules)
        self.with_code = [pool for pool in self.of_task.values() if isinstance(pool, PoolWithCode)]

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        self._runner.run(work, context=contextvars.copy_context())

    def close(self) -> None:
        for pool in self.of_task.values():
            if pool.has_work:
                self.run(pool.end())
        self._runner.close()
