"""A `RewardServer` runs in a reward's process. It loads the reward, and answers each request under its ticket."""

import asyncio
import math
import os
import select
import sys
import traceback
from ast import literal_eval
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from conf.redaction import MASK_START, map_texts
from conf.schema import Config, ModelConfig
from conf.secrets import redactor_for
from stages.images.for_users import without_data_urls
from stages.images.store import ImageStore
from stages.processes.failures import ServiceError, diagnose, shortened
from stages.processes.session import Channel
from stages.rewards.functions import load_reward
from stages.rewards.reward import Answer, Reward, RewardCall, Sample, TrainerState
from stages.user_code import resolved


class RewardServer:
    def __init__(self, settings: ModelConfig, config: Config) -> None:
        self._settings, self._config, self._redactor = settings, config, redactor_for(config)
        self._redactor.scrub_output()

    def serve(self, channel: Channel) -> None:
        """Reply first with the error of loading, or else with how the reward is to be called."""
        self._channel = channel
        try:
            reward = load_reward(self._settings)
            reward.load(self._config)
        except Exception:
            return channel.send(shortened(self._redactor.scrub(traceback.format_exc())))
        channel.send((reward.batched, reward.runs != "in_turn", reward.keeps_time))
        if reward.runs == "in_turn":
            self._serve_in_turn(reward)
        asyncio.run(self._serve_at_once(reward, self._settings.call.concurrency))

    def _serve_in_turn(self, reward: Reward) -> NoReturn:
        """Call the function in the main thread with no loop running, so that it may use signals or `asyncio.run`."""
        with asyncio.Runner() as runner:
            while True:
                ticket, samples, state = self._receive()
                try:
                    call = self._call(reward, samples, state)
                    answers = call.answers(resolved(call.run(), runner))
                except Exception as error:
                    answers = _failures(reward, samples, error)
                self._reply(ticket, answers)

    async def _serve_at_once(self, reward: Reward, concurrency: int) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(concurrency))  # also for a function's own `asyncio.to_thread`
        readable = asyncio.Event()
        loop.add_reader(self._channel.fileno(), readable.set)
        async with asyncio.TaskGroup() as tasks:
            while await readable.wait():
                readable.clear()
                while select.select([self._channel], [], [], 0)[0]:
                    tasks.create_task(self._answer(reward, *self._receive()))

    async def _answer(self, reward: Reward, ticket: int, samples: list[Sample], state: TrainerState) -> None:
        try:
            call = self._call(reward, samples, state)
            running = asyncio.to_thread(call.run) if reward.runs == "in_threads" else call.run()
            answers = call.answers(await running)
        except Exception as error:
            answers = _failures(reward, samples, error)
        self._reply(ticket, answers)

    def _call(self, reward: Reward, samples: list[Sample], state: TrainerState) -> RewardCall:
        if self._config.has_images and self._settings.see_images and reward.takes_images:
            store = ImageStore.of_run(self._config)
            return reward.call([reward.with_images(sample, store) for sample in samples], state)
        return reward.call([sample.as_text_alone() for sample in samples], state)

    def _receive(self) -> tuple[int, list[Sample], TrainerState]:
        """Return the next request. The journal has labels for an environment's secrets, and a reward gets them back."""
        ticket, samples, state = self._channel.receive()
        return ticket, [self._unmasked(sample) for sample in samples], state

    def _unmasked(self, sample: Sample) -> Sample:
        attributes = dict(sample.environment or {})
        masked = [name for name, text in attributes.items() if MASK_START in text]
        for name in masked:
            attributes[name] = ascii(self._redactor.unmask(literal_eval(attributes[name])))
        return sample._replace(environment=attributes) if masked else sample

    def _reply(self, ticket: int, answers: list[Answer]) -> None:
        if self._channel.is_in_a_fork:
            print(shortened(answers[0].error), end="", file=sys.stderr)
            os._exit(1 if answers[0].error else 0)
        errors = {error: shortened(self._scrubbed(error)) for error in {answer.error for answer in answers}}
        scrubbed = [vars(one) | {"error": errors[one.error], "extras": self._scrubbed(one.extras)} for one in answers]
        self._channel.send((ticket, scrubbed))

    def _scrubbed(self, value: Any) -> Any:
        return self._redactor.scrub(map_texts(without_data_urls, value))


def _failures(reward: Reward, samples: list[Sample], error: Exception) -> list[Answer]:
    message = str(error) if isinstance(error, ServiceError) else traceback.format_exc()
    if hint := reward.hint(samples, error):
        message = f"{message.rstrip()}. {hint}\n"
    diagnosis = diagnose(error)
    return [Answer(math.nan, message, diagnosis.cause, diagnosis.retry_after_s)] * len(samples)
