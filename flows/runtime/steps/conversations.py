"""`Conversations` runs a step's rollouts of several turns, each at its own pace, and journals each as it finishes.

The driver holds the conversations, the generator's replicas only complete token ids, and the user's code has
processes of its own. So no turn waits for another rollout's tool.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from flows.plan.steps import RunStep
from flows.process.errors import Halted, RunFailed, WorkerLost
from flows.runtime.steps.context import StepContext
from flows.runtime.steps.inference import journal_outcome, stage_call
from flows.runtime.steps.rollout_pool import PoolWithCode, TaskPools
from stages.batch import TASK, Batch
from stages.chat.trajectory import Trajectory
from stages.engines.inputs import INPUT_COLUMNS
from stages.ops.call import Outcome
from stages.ops.converse import converse
from stages.ops.generate import BEGUN, sample_seeds
from stages.rewards.engine import PROMPTS_TO_GIVE_UP
from stages.rollout.adapters import RolloutTask
from stages.rollout.conversation import AgentMisused
from stages.rollout.outages import Patience, StayedAway
from stages.rollout.queues import RequestQueue
from stages.seeds import derive_seed
from stages.stage import Context
from stages.worker.worker import Worker

POLL_S = 0.1


class Conversations:
    def __init__(self, context: StepContext, step: RunStep) -> None:
        resources, experience = context.resources, context.experience
        assert resources.turns
        self._context, self._step, self._config = context, step, resources.config
        self._turns = resources.turns
        self._task_of = experience.data[TASK] if self._config.tasks else ("",) * len(experience.data)  # by row
        self._stage = experience.graph[step.stage].stage
        self._missing = np.flatnonzero(experience.missing(step.stage))
        self._tokens = self._config.sampling.tokens_per_round if BEGUN in experience.data else None
        placed = resources.plan.models[step.model]
        width, called = placed.spec.tp_size, 1 if placed.spec.in_server else placed.spec.tp_size
        self._replicas = [range(first, first + called) for first in range(0, placed.ranks, width)]
        self._versions = placed.spec.sync_policy.to_read(context.schedule, context.episode, resources.first_version)
        self._finished: dict[int, Trajectory] = {}  # by row, until they are journalled. A paused one is here too
        self._failed: dict[int, Trajectory] = {}
        self._at_once = self._config.rollout.concurrency  # of which some may wait for room on a node
        # A round of partial rollouts may hold only the few that are left, and all of those may fail.
        is_a_remainder = self._tokens is not None and len(experience.data) < self._config.runtime.sample_per_episode
        done = experience.all_rows if is_a_remainder else np.flatnonzero(~experience.missing(step.stage))
        self._working = {self._task_of[row] for row in done}  # the tasks whose rollouts do not all fail
        self._failures: Counter[str] = Counter()  # by task

    def run(self) -> None:
        """Run and journal the missing rollouts. If all fail, journal none, so a resume runs them with fixed code."""
        call = stage_call(self._context, self._step, self._versions)
        everyone, pool = [rank for ranks in self._replicas for rank in ranks], None
        try:
            positions = self._call(everyone, Worker.open_stream, call, -(-len(self._missing) // len(self._replicas)))
            pool = self._pool(positions)
            pool.run(self._run_all(pool))
        except BaseException as error:
            if pool:
                self._close(pool)
            with suppress(WorkerLost, RunFailed, Halted):
                self._call(everyone, Worker.close_stream)
            self._journal(self._finished)
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            if isinstance(error, StayedAway | AgentMisused):
                raise RunFailed(f"{self._context.title}: {error}") from None
            raise error from None
        if not self._tokens:
            self._close(pool)
        self._call(everyone, Worker.close_stream)
        self._journal(self._finished)
        self._require_working_code()
        self._journal(self._failed)

    def _pool(self, positions: float) -> TaskPools:
        """Return the pools that hold the paused rollouts, or new ones."""
        paused = self._turns.paused
        if self._tokens and paused:
            return paused[0]
        pool = TaskPools(self._turns, self._config, self._context.schedule, positions)
        if self._tokens:
            paused.append(pool)
        return pool

    def _close(self, pool: TaskPools) -> None:
        if self._tokens:
            self._turns.paused.clear()
        pool.close()

    async def _run_all(self, pools: TaskPools) -> None:
        logs = self._context.resources.directory.path / "logs"
        logs.mkdir(exist_ok=True)
        for code in self._turns.codes.values():
            code.log = logs / "rollout.log"
        loop, waiting = asyncio.get_running_loop(), self._tasks()

        async def take_rollouts() -> None:
            for row, task, group in waiting:
                pool = pools.of_task[self._task_of[row]]
                # A group stays on one replica, so that its prompt is in one cache.
                trajectory = await pool.advance(task, group % len(self._replicas), self._tokens)
                if isinstance(pool, PoolWithCode):
                    await self._require_new_problems(pool, task)
                    if trajectory and not pool.code.settings.environment:  # only that writes a prompt of its own
                        trajectory.prompt = task.prompt
                self._note(row, trajectory or Trajectory(prompt=task.prompt, is_paused=True))

        with ThreadPoolExecutor(len(self._replicas)) as threads:
            in_thread: Callable[..., Any] = loop.run_in_executor
            exchange = partial(in_thread, threads, self._call)
            queues = [RequestQueue(partial(exchange, ranks, Worker.exchange)) for ranks in self._replicas]
            for pool in pools.of_task.values():
                pool.queues = queues
            async with asyncio.TaskGroup() as group:
                services = [group.create_task(queue.serve()) for queue in queues]
                takers = [group.create_task(take_rollouts()) for _ in range(min(self._at_once, len(self._missing)))]
                while (await asyncio.wait(takers, timeout=POLL_S))[1]:
                    await self._keep_watch(pools)
                for service in services:
                    service.cancel()

    async def _keep_watch(self, pools: TaskPools) -> None:
        finished, self._finished = self._finished, {}
        await asyncio.to_thread(self._journal, finished)
        for pool in pools.with_code:
            pool.code.places.raise_if_failed()
            if pool.endpoint:
                pool.endpoint.raise_if_failed()
            if pool.outages.is_waiting:  # that wait has a limit of its own
                self._context.pause(0)
        await asyncio.to_thread(self._context.waiter.some, [])  # the step's deadline, and the run's end

    def _tasks(self) -> Iterator[tuple[int, RolloutTask, int]]:
        """Yield each missing row with its task and the number of its group."""
        experience, context = self._context.experience, self._stage_context()
        ids, data = experience.data["sample_id"], experience.data
        if self._tokens:  # a group's first sample may have finished in an earlier round
            first_ids = ids - ids % self._config.workflow.samples_per_prompt
        else:
            _, firsts, members = np.unique(data["group_id"], return_index=True, return_inverse=True)
            first_ids = ids[firsts][members]
        seeds, first_seeds = sample_seeds(ids, context).tolist(), sample_seeds(first_ids, context).tolist()
        groups = np.unique(first_ids, return_inverse=True)[1].tolist()
        given = experience.inputs(self._step.stage, experience.all_rows)
        columns = {own: given[name] for own, name in self._stage.reads.items() if own in INPUT_COLUMNS}
        for row in self._missing.tolist():
            inputs = {name: column[row] for name, column in columns.items()}
            group_seed = derive_seed(first_seeds[row], "group")
            yield row, RolloutTask(data["prompt"][row], data["row"][row], seeds[row], group_seed, inputs), groups[row]

    def _note(self, row: int, trajectory: Trajectory) -> None:
        (self._failed if trajectory.error else self._finished)[row] = trajectory
        task = self._task_of[row]
        if trajectory.error:
            self._failures[task] += 1
        else:
            self._working.add(task)
        if task in self._working:
            return
        # Failures are quick, so they would be the first to come even where most rollouts work.
        code = self._turns.codes.get(task)
        room = sum(place.room.running for place in code.places.living) if code else self._at_once
        enough = min(room, self._at_once) + PROMPTS_TO_GIVE_UP * self._config.workflow.samples_per_prompt
        if self._failures[task] >= enough:
            self._give_up(task)

    def _require_working_code(self) -> None:
        """Stop the run if all rollouts have failed, or a task's on so many prompts that the policy is not the cause."""
        groups = Counter(self._task_of[rows[0]] for rows in self._context.experience.data.groups())
        for task, code in self._turns.codes.items():
            code.failed_groups = 0 if task in self._working else code.failed_groups + groups[task]
            is_all = not self._working and groups.total() > 1
            enough = 2 if self._context.episode <= 1 else PROMPTS_TO_GIVE_UP
            if self._failures[task] and (is_all or (task and code.failed_groups >= enough)):
                self._give_up(task)

    async def _require_new_problems(self, pool: PoolWithCode, task: RolloutTask) -> None:
        """Stop the run if all groups meet one problem only because each has a new instance of the environment."""
        code = pool.code
        if len(code.openings) < 2 or not code.may_repeat_a_problem:
            return
        code.may_repeat_a_problem = False
        if len(set(code.openings.values())) > 1:
            return
        if await pool.driver(task, Patience(pool.outages)).changes_with_each_reset():
            raise RunFailed(
                "The environment gave every group the same prompt, although one instance gives another at its second "
                "`reset`. Each rollout has a new instance and module, so a counter or an iterator never advances.\n"
                "Draw the problem at random in `reset`, or take it from the data's row, and resume."
            )

    def _give_up(self, task: str) -> None:
        first = self._failed[min(row for row in self._failed if self._task_of[row] == task)].error
        which = f"{self._failures[task]} rollouts" + (f" of the task '{task}'" if task else "")
        raise RunFailed(f"{first}\n{self._context.title} failed: all of {which} did, as above.")

    def _journal(self, trajectories: dict[int, Trajectory]) -> None:
        if not trajectories:
            return
        rows, context = np.array(sorted(trajectories)), self._stage_context()
        tasks = Batch({TASK: tuple(self._task_of[row] for row in rows)} if self._config.tasks else {})
        written = converse(tasks, context, trajectories=[trajectories[row] for row in rows])
        assert written
        batch = Batch({column: written[own] for own, column in self._stage.writes.items()})
        journal_outcome(self._context, self._step.stage, rows, Outcome(batch, context.metrics, context.warnings))

    def _call(self, ranks: Any, method: Callable[..., Any], *args: Any) -> Any:
        """Call a method of the generator on `ranks`, and return the first rank's result."""
        resources = self._context.resources
        return self._context.wait([resources.submit(self._step.model, rank, method, *args) for rank in ranks])[0]

    def _stage_context(self) -> Context[None]:
        return Context(self._config, self._context.episode, self._context.schedule)
