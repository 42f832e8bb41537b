"""The main program of a reward's process: it loads the reward, and answers each request under that request's id."""

import asyncio
import inspect
import math
import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from stages.rewards.functions import load_reward
from stages.rewards.outage import ServiceError, cause_of
from stages.rewards.reward import Reward
from stages.rewards.samples import Answer, Sample, TrainerState


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._pid = connection, os.getpid()
        os.register_at_fork(after_in_child=connection.close)

    def serve(self) -> None:
        """Reply 0 is the error of loading, or else whether the reward takes batches and many calls at once."""
        settings, config = self._connection.recv()
        try:
            reward = load_reward(settings)
            reward.load(config)
        except Exception:
            return self._connection.send((0, traceback.format_exc()))
        self._connection.send((0, (reward.batched, reward.runs != "in_turn")))
        if reward.runs == "in_turn":
            self._serve_in_turn(reward)
        asyncio.run(self._serve_at_once(reward, settings.call.concurrency))

    def _serve_in_turn(self, reward: Reward) -> NoReturn:
        """In the main thread with no loop running, so that the function may use signals or `asyncio.run`."""
        with asyncio.Runner() as runner:
            while True:
                request, samples, state = self._connection.recv()
                try:
                    call = reward.call(samples, state)
                    result = call.run()
                    answers = call.answers(runner.run(_awaited(result)) if inspect.isawaitable(result) else result)
                except Exception as error:
                    answers = _failures(reward, samples, error)
                self._reply(request, answers)

    async def _serve_at_once(self, reward: Reward, concurrency: int) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(concurrency))  # also for a function's own `asyncio.to_thread`
        readable = asyncio.Event()
        loop.add_reader(self._connection.fileno(), readable.set)
        async with asyncio.TaskGroup() as tasks:
            while await readable.wait():
                readable.clear()
                while self._connection.poll():
                    tasks.create_task(self._answer(reward, *self._connection.recv()))

    async def _answer(self, reward: Reward, request: int, samples: list[Sample], state: TrainerState) -> None:
        try:
            call = reward.call(samples, state)
            answers = call.answers(await (asyncio.to_thread(call.run) if reward.runs == "in_threads" else call.run()))
        except Exception as error:
            answers = _failures(reward, samples, error)
        self._reply(request, answers)

    def _reply(self, request: int, answers: list[Answer]) -> None:
        if os.getpid() != self._pid:  # the function has forked, and its child has returned or raised
            print(answers[0].error, end="", file=sys.stderr)
            os._exit(1 if answers[0].error else 0)
        self._connection.send((request, answers))


async def _awaited(result: Any) -> Any:
    return await result


def _failures(reward: Reward, samples: list[Sample], error: Exception) -> list[Answer]:
    if isinstance(error, ServiceError):
        return [Answer(math.nan, str(error), error.cause, error.retry_after_s)] * len(samples)
    trace = traceback.format_exc()
    if hint := reward.hint(samples, error):
        trace = f"{trace.rstrip()}. {hint}\n"
    return [Answer(math.nan, trace, cause_of(error))] * len(samples)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)  # a program that the function runs must not hold the pipe open
    Server(Connection(int(sys.argv[1]))).serve()
