"""A `RolloutPool` holds the rollouts in progress, with the event loop and the endpoint that they run on."""

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from stages.chat.trajectory import Trajectory
from stages.data.tokenizer import Tokenizer
from stages.rollout.adapters import RolloutDriver, RolloutTask
from stages.rollout.conversation import Conversation, TurnRules
from stages.rollout.endpoint import AgentEndpoint
from stages.rollout.outages import Outages, Patience
from stages.rollout.processes import UserCode
from stages.rollout.queues import RequestQueue, TokenBudget

_TOKENIZING = ThreadPoolExecutor(1, thread_name_prefix="tokenizing")  # apart, so that no replica waits behind it


@dataclass(frozen=True)
class _InProgress:
    result: asyncio.Task[Trajectory]
    budget: TokenBudget


class RolloutPool:
    """With partial rollouts, one pool lasts from round to round. Its loop then stands still between the rounds."""

    def __init__(self, code: UserCode, tokenizer: Tokenizer, rules: TurnRules) -> None:
        self._code, self._tokenizer, self._rules = code, tokenizer, rules
        self._runner, self.outages = asyncio.Runner(), Outages(code, self._attempt)
        self.endpoint: AgentEndpoint | None = None
        self._in_progress: dict[int, _InProgress] = {}  # by the task's seed
        self.queues: list[RequestQueue] = []  # one for each replica, during a round
        self._serving: asyncio.Task[None] | None = None

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        self._runner.run(work, context=contextvars.copy_context())

    def close(self) -> None:
        """End the rollouts that are left, with their processes."""
        if self._in_progress or self._serving:
            self.run(self._end())
        self._runner.close()

    async def _end(self) -> None:
        """End the rollouts, and only then the endpoint, which answers their agents meanwhile."""
        for tasks in ([rollout.result for rollout in self._in_progress.values()], list(filter(None, [self._serving]))):
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def advance(self, task: RolloutTask, replica: int, tokens: int | None) -> Trajectory | None:
        """Begin a rollout or go on with it. Return None if it has sampled `tokens` more, and is paused."""
        if self._code.settings.agent and not self.endpoint:
            self.endpoint = AgentEndpoint(self._code.settings.host, self._code.for_the_policy)
            self._serving = asyncio.create_task(self.endpoint.serve())
        allowance = self.queues[replica], tokens or math.inf
        if task.seed in self._in_progress:
            self._in_progress[task.seed].budget.renew(*allowance)
        else:
            result = asyncio.create_task(self.outages.run(task))
            self._in_progress[task.seed] = _InProgress(result, TokenBudget(*allowance))
        rollout = self._in_progress[task.seed]
        paused = asyncio.create_task(rollout.budget.is_spent.wait())
        await asyncio.wait([rollout.result, paused], return_when=asyncio.FIRST_COMPLETED)
        paused.cancel()
        return self._in_progress.pop(task.seed).result.result() if rollout.result.done() else None

    def driver(self, task: RolloutTask, patience: Patience) -> RolloutDriver:
        rollout = self._in_progress.get(task.seed)
        budget = rollout.budget if rollout else TokenBudget(self.queues[0], math.inf)  # a control has ended before
        if patience.failed_at:  # others wait for the rollout that tries a server again, so it may not pause
            budget.left = math.inf
        conversation = Conversation(budget.complete, self._with_chat, self._rules, task.seed, task.inputs)
        return RolloutDriver(self._code, self.endpoint, conversation, task, patience)

    def _attempt(self, task: RolloutTask, patience: Patience) -> Awaitable[Trajectory]:
        return self.driver(task, patience).run()

    def _with_chat(self, function: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        return asyncio.get_running_loop().run_in_executor(_TOKENIZING, self._tokenizer.apply, function, *args)
