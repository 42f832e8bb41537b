"""The main program of a reward's process: it loads the reward, and answers each request under that request's id."""

import asyncio
import inspect
import math
import os
import sys
import traceback
from ast import literal_eval
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from conf.redaction import MASK_START
from conf.secrets import redactor_for
from stages.processes.failures import diagnose, shortened
from stages.rewards.functions import load_reward
from stages.rewards.outage import ServiceError
from stages.rewards.reward import Reward
from stages.rewards.samples import Answer, Sample, TrainerState


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._pid = connection, os.getpid()
        os.register_at_fork(after_in_child=connection.close)

    def serve(self) -> None:
        """Reply 0 is the error of loading, or else whether the reward takes batches and many calls at once."""
        settings, config = self._connection.recv()
        self._redactor = redactor_for(config)
        self._redactor.scrub_output()
        try:
            reward = load_reward(settings)
            reward.load(config)
        except Exception:
            return self._connection.send((0, shortened(self._redactor.scrub(traceback.format_exc()))))
        self._connection.send((0, (reward.batched, reward.runs != "in_turn")))
        if reward.runs == "in_turn":
            self._serve_in_turn(reward)
        asyncio.run(self._serve_at_once(reward, settings.call.concurrency))

    def _serve_in_turn(self, reward: Reward) -> NoReturn:
        """In the main thread with no loop running, so that the function may use signals or `asyncio.run`."""
        with asyncio.Runner() as runner:
            while True:
                request, samples, state = self._receive()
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
                    tasks.create_task(self._answer(reward, *self._receive()))

    async def _answer(self, reward: Reward, request: int, samples: list[Sample], state: TrainerState) -> None:
        try:
            call = reward.call(samples, state)
            answers = call.answers(await (asyncio.to_thread(call.run) if reward.runs == "in_threads" else call.run()))
        except Exception as error:
            answers = _failures(reward, samples, error)
        self._reply(request, answers)

    def _receive(self) -> tuple[int, list[Sample], TrainerState]:
        """Return the next request. The journal has labels for an environment's secrets, and a reward gets them back."""
        request, samples, state = self._connection.recv()
        return request, [self._unmasked(sample) for sample in samples], state

    def _unmasked(self, sample: Sample) -> Sample:
        attributes = dict(sample.environment or {})
        masked = [name for name, text in attributes.items() if MASK_START in text]
        for name in masked:
            attributes[name] = ascii(self._redactor.unmask(literal_eval(attributes[name])))
        return sample._replace(environment=attributes) if masked else sample

    def _reply(self, request: int, answers: list[Answer]) -> None:
        if os.getpid() != self._pid:  # the function has forked, and its child has returned or raised
            print(shortened(answers[0].error), end="", file=sys.stderr)
            os._exit(1 if answers[0].error else 0)
        scrub = self._redactor.scrub
        errors = {error: shortened(scrub(error)) for error in {answer.error for answer in answers}}
        scrubbed = [replace(answer, error=errors[answer.error], extras=scrub(answer.extras)) for answer in answers]
        self._connection.send((request, scrubbed))


async def _awaited(result: Any) -> Any:
    return await result


def _failures(reward: Reward, samples: list[Sample], error: Exception) -> list[Answer]:
    if isinstance(error, ServiceError):
        return [Answer(math.nan, str(error), error.cause, error.retry_after_s)] * len(samples)
    trace = traceback.format_exc()
    if hint := reward.hint(samples, error):
        trace = f"{trace.rstrip()}. {hint}\n"
    diagnosis = diagnose(error)
    return [Answer(math.nan, trace, diagnosis.cause, diagnosis.retry_after_s)] * len(samples)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)  # a program that the function runs must not hold the pipe open
    Server(Connection(int(sys.argv[1]))).serve()
