"""Runs a step's rollouts of several turns, each at its own pace, and journals each as it finishes.

The driver holds the conversations, the generator's replicas only complete token ids, and the user's code has
processes of its own. So no turn waits for another rollout's tool.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from flows.plan.steps import RunStep
from flows.process.errors import Halted, RunFailed, WorkerLost
from flows.runtime.steps.context import StepContext
from flows.runtime.steps.inference import journal_outcome, stage_call
from flows.runtime.steps.turn_queue import TurnQueue
from stages.batch import Batch
from stages.chat.trajectory import Trajectory
from stages.ops.call import Outcome
from stages.ops.converse import converse
from stages.ops.generate import phase_sampling, sample_seeds
from stages.rewards.engine import PROMPTS_TO_GIVE_UP
from stages.rollout.adapters import AgentMisused, Rollout, Task
from stages.rollout.conversation import Conversation, Limits
from stages.rollout.endpoint import Endpoint
from stages.rollout.outages import Outages, Patience, StayedAway
from stages.seeds import derive_seed
from stages.stage import Context
from stages.worker.worker import Worker

POLL_S = 0.1
log = logging.getLogger("rota")


class Conversations:
    def __init__(self, context: StepContext, step: RunStep) -> None:
        resources, experience = context.resources, context.experience
        assert resources.turns
        self._context, self._step, self._config = context, step, resources.config
        self._code, self._tokenizer = resources.turns.code, resources.turns.tokenizer
        self._stage = experience.graph[step.stage].stage
        self._missing = np.flatnonzero(experience.missing(step.stage))
        placed = resources.plan.models[step.model]
        width, called = placed.spec.tp_size, 1 if placed.spec.in_server else placed.spec.tp_size
        self._replicas = [range(first, first + called) for first in range(0, placed.ranks, width)]
        self._versions = placed.spec.sync_policy.to_read(context.schedule, context.episode, resources.first_version)
        self._finished: dict[int, Trajectory] = {}  # by row, until they are journalled
        self._failed: dict[int, Trajectory] = {}
        self._at_once = self._code.most_at_once()
        self._has_worked = len(self._missing) < len(experience.data)

    def run(self) -> None:
        """A failed rollout is journalled last: if all fail, none is, and a resume runs them with the fixed code."""
        sampling, rows = phase_sampling(self._stage_context()), -(-len(self._missing) // len(self._replicas))
        call = stage_call(self._context, self._step, self._versions)
        everyone = [rank for ranks in self._replicas for rank in ranks]
        try:
            positions = self._call(everyone, Worker.begin_turns, call, sampling, rows)
            asyncio.run(self._run_all(Limits.of(self._config, positions)))
        except BaseException as error:
            with suppress(WorkerLost, RunFailed, Halted):
                self._call(everyone, Worker.end_turns)
            self._journal(self._finished)
            first = _first_of(error)
            if isinstance(first, StayedAway | AgentMisused):
                raise RunFailed(f"{self._context.title}: {first}") from None
            raise first from None
        self._call(everyone, Worker.end_turns)
        self._journal(self._finished)
        if not self._has_worked and len(self._context.experience.data.groups()) > 1:
            self._give_up()
        self._journal(self._failed)

    async def _run_all(self, limits: Limits) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(len(self._replicas) + 4))
        rollout = self._config.rollout
        queues = [TurnQueue(partial(asyncio.to_thread, self._call, ranks, Worker.complete)) for ranks in self._replicas]
        sampling = phase_sampling(self._stage_context())
        decided = {"top_p": sampling.top_p, "top_k": sampling.top_k, "ignore_eos": sampling.ignore_eos}
        endpoint = (
            Endpoint(rollout.host, self._warn_once, self._code.for_the_policy, decided) if rollout.agent else None
        )
        (logs := self._context.resources.directory.path / "logs").mkdir(exist_ok=True)
        self._code.log = logs / "rollout.log"
        tasks = self._tasks()
        waiting = iter(self._missing.tolist())
        groups = np.unique(self._context.experience.data["group_id"], return_inverse=True)[1]
        # A group's prompt is then in one cache.
        queue_of = {task.group_seed: queues[group % len(queues)] for task, group in zip(tasks, groups, strict=True)}

        def rollout_of(task: Task, patience: Patience) -> Rollout:
            queue = queue_of.get(task.group_seed, queues[0])  # a control may be of an earlier step
            conversation = Conversation(queue.complete, self._with_chat, limits, task.seed)
            return Rollout(self._code, endpoint, conversation, task, patience)

        outages = Outages(self._code, lambda task, patience: rollout_of(task, patience).run())

        async def take_rollouts() -> None:
            for row in waiting:
                trajectory = await outages.run(tasks[row])
                await self._require_new_problems(rollout_of(tasks[row], Patience(outages)))
                self._note(row, trajectory)

        async with asyncio.TaskGroup() as group:
            services = [group.create_task(service.serve()) for service in (*queues, endpoint) if service]
            takers = [group.create_task(take_rollouts()) for _ in range(min(self._at_once, len(self._missing)))]
            while (await asyncio.wait(takers, timeout=POLL_S))[1]:
                finished, self._finished = self._finished, {}
                await asyncio.to_thread(self._journal, finished)
                if outages.is_waiting:  # that wait has a limit of its own
                    self._context.pause(0)
                await asyncio.to_thread(self._context.waiter.some, [])  # the step's deadline, and the run's end
            for service in services:
                service.cancel()

    def _tasks(self) -> list[Task]:
        data = self._context.experience.data
        seeds = sample_seeds(data["sample_id"], self._stage_context()).tolist()
        firsts = {row: seeds[rows[0]] for rows in data.groups() for row in rows.tolist()}
        return [
            Task(data["prompt"][row], data["row"][row], seed, derive_seed(firsts[row], "group"))
            for row, seed in enumerate(seeds)
        ]

    def _note(self, row: int, trajectory: Trajectory) -> None:
        (self._failed if trajectory.error else self._finished)[row] = trajectory
        self._has_worked |= not trajectory.error
        # Failures are quick, so they would be the first to come even where most rollouts work.
        enough = self._at_once + PROMPTS_TO_GIVE_UP * self._config.workflow.samples_per_prompt
        if not self._has_worked and len(self._failed) >= enough:
            self._give_up()

    async def _require_new_problems(self, rollout: Rollout) -> None:
        """Stop the run if all groups meet one problem only because each has a new instance of the environment."""
        code = self._code
        if len(code.openings) < 2 or not code.may_repeat_a_problem:
            return
        code.may_repeat_a_problem = False
        if len(set(code.openings.values())) == 1 and await rollout.changes_with_each_reset():
            raise RunFailed(
                "The environment gave every group the same prompt, although one instance gives another at its second "
                "`reset`. Each rollout has a new instance and module, so a counter or an iterator never advances.\n"
                "Draw the problem at random in `reset`, or take it from the data's row, and resume."
            )

    def _give_up(self) -> None:
        first = self._failed[min(self._failed)].error
        raise RunFailed(f"{first}\n{self._context.title} failed: all of {len(self._failed)} rollouts did, as above.")

    def _journal(self, trajectories: dict[int, Trajectory]) -> None:
        if not trajectories:
            return
        rows, context = np.array(sorted(trajectories)), self._stage_context()
        written = converse(Batch({}), context, trajectories=[trajectories[row] for row in rows])
        assert written
        batch = Batch({column: written[own] for own, column in self._stage.writes.items()})
        journal_outcome(self._context, self._step.stage, rows, Outcome(batch, context.metrics, context.warnings))

    def _call(self, ranks: Any, method: Callable[..., Any], *args: Any) -> Any:
        """Gives the first rank's result."""
        resources = self._context.resources
        return self._context.wait([resources.submit(self._step.model, rank, method, *args) for rank in ranks])[0]

    def _with_chat(self, function: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        return asyncio.get_running_loop().run_in_executor(_TOKENIZING, self._tokenizer.apply, function, *args)

    def _stage_context(self) -> Context[None]:
        return Context(self._config, self._context.episode, self._context.schedule)

    def _warn_once(self, message: str) -> None:
        if message not in self._code.warned:
            self._code.warned.add(message)
            log.warning("%s", message)


_TOKENIZING = ThreadPoolExecutor(1, thread_name_prefix="tokenizing")  # apart, so that no replica waits behind it


def _first_of(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
