"""The engine of a reward that is a function or a service."""

import math
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from conf.schema import ModelConfig
from stages.batch import Batch
from stages.engines.base import Engine, ModelSpec, RankContext
from stages.rewards.functions import load_reward
from stages.rewards.outage import Answers, Outage, Sample, samples_of
from stages.rewards.process import Outcome, RewardProcess

PROMPTS_TO_GIVE_UP = 16  # for a reward that has not worked once
NOT_SENT = Outcome(math.nan, "it was not sent", "away")
Result = TypeVar("Result")


class RewardAlwaysFails(RuntimeError):
    """So many samples in a row had no reward that the fault is the reward's, not theirs."""


def check_callable(settings: ModelConfig) -> None:
    """Raises `Refusal` for a function that cannot be imported or called, or a service that is described wrongly."""
    load_reward(settings)


class CallableEngine(Engine):
    def __init__(self, spec: ModelSpec, rank_context: RankContext) -> None:
        super().__init__(spec, rank_context)
        self.last_error = ""  # one line on the newest failure
        self._failures_in_a_row, self._has_worked = 0, False
        self._known: Answers = {}
        self._new: Answers = {}
        self._outage: Outage | None = None
        self._unreached_in_a_row = 0
        self._control: Sample | None = None  # one that was answered, to find out whether the reward still answers
        count, start_timeout_s = spec.settings.num_cpu, rank_context.config.runtime.start_timeout_s
        self._threads = ThreadPoolExecutor(count, thread_name_prefix=f"reward-{spec.name}")
        self._processes = [RewardProcess(spec.settings, start_timeout_s) for _ in range(count)]
        self._idle: SimpleQueue[RewardProcess] = SimpleQueue()
        try:
            for process in self._processes:
                process.wait_until_loaded()
                self._idle.put(process)
        except BaseException:
            self.close()
            raise

    def unless_away(self, stage: Callable[[], Result], known: Answers) -> Result | Outage:
        """Calls a stage that uses `scores`. Its result counts only if the reward was reached for every sample."""
        self._known, self._new, self._outage = known, {}, None
        failures_before = self._failures_in_a_row
        try:
            result = stage()
        except Exception:
            if not self._outage:
                raise
        if self._outage:
            self._failures_in_a_row = failures_before  # the chunk comes again
        return self._outage or result

    def scores(self, batch: Batch) -> np.ndarray:
        samples = samples_of(batch)
        outcomes = {key: Outcome(self._known[key]) for key, _ in samples if key in self._known}
        self._control = self._control or next((sample for key, sample in samples if key in outcomes), None)
        wanted = [(key, sample) for key, sample in samples if key not in outcomes]
        if self._unreached_in_a_row:  # the first samples may be what the service fails on
            random.Random().shuffle(wanted)
        self._unreached_in_a_row = 0
        futures = {key: self._threads.submit(self._answer, sample) for key, sample in wanted}
        try:
            for key, _ in samples:
                outcomes[key] = outcome = outcomes.get(key) or futures[key].result()
                self._note(key, outcome)
                if not self._outage:
                    self._count(outcome)
        finally:
            for future in futures.values():
                future.cancel()
        return np.array([outcomes[key].score for key, _ in samples], dtype=np.float32)

    def close(self) -> None:
        for process in self._processes:
            process.close()
        self._threads.shutdown(cancel_futures=True)

    def _answer(self, sample: Sample) -> Outcome:
        if self._unreached_in_a_row > len(self._processes):  # each would take its time to fail the same way
            return NOT_SENT
        outcome = self._call(sample)
        if outcome.cause == "unclear" and self._answers_the_control():
            outcome = self._call(sample)  # an outage may have just ended
            if outcome.cause == "unclear" and self._answers_the_control():
                outcome = outcome._replace(cause="sample")
        self._unreached_in_a_row = 0 if outcome.cause == "sample" else self._unreached_in_a_row + 1
        if not outcome.error:
            self._control = sample
        return outcome

    def _answers_the_control(self) -> bool:
        return self._control is not None and not self._call(self._control).error

    def _call(self, sample: Sample) -> Outcome:
        process = self._idle.get()  # there are as many as threads
        try:
            return process.call(*sample)
        finally:
            self._idle.put(process)

    def _note(self, key: str, outcome: Outcome) -> None:
        if outcome.error and outcome is not NOT_SENT:
            self.last_error = outcome.error.strip().splitlines()[-1]
        if not outcome.error and key not in self._known:
            self._new[key] = outcome.score
        if outcome.cause != "sample":
            self._outage = self._outage or Outage("", self._new)
            self._outage.retry_after_s = max(self._outage.retry_after_s, outcome.retry_after_s)
            self._outage.denied |= outcome.cause == "denied"
            if outcome is not NOT_SENT:
                self._outage.reason = self.last_error

    def _count(self, outcome: Outcome) -> None:
        """Failures are counted across calls, because a chunk may hold a single row."""
        if not outcome.error:
            self._failures_in_a_row, self._has_worked = 0, True
            return
        self._failures_in_a_row += 1
        config = self.rank_context.config
        group, limit = config.workflow.samples_per_prompt, config.runtime.sample_per_episode
        if not self._has_worked:
            limit = min(limit, PROMPTS_TO_GIVE_UP * group)
        if self._failures_in_a_row >= max(limit, 2 * group):
            count, self._failures_in_a_row = self._failures_in_a_row, 0
            raise RewardAlwaysFails(
                f"'{self.spec.name}' failed on {count} samples in a row. The last:\n{outcome.error}"
            )
