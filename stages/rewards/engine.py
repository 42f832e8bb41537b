"""The engine of a reward that is a function or a service."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import numpy as np

from conf.schema import ModelConfig
from stages.batch import Batch
from stages.engines.base import Engine, ModelSpec, Site
from stages.rewards.functions import load_reward
from stages.rewards.process import Outcome, RewardProcess

PROMPTS_TO_GIVE_UP = 16  # for a reward that has not worked once


class RewardAlwaysFails(RuntimeError):
    """So many samples in a row had no reward that the fault is the reward's, not theirs."""


def check_callable(settings: ModelConfig) -> None:
    """Raises `Refusal` for a function that cannot be imported or called, or a service that is described wrongly."""
    load_reward(settings)


class CallableEngine(Engine):
    def __init__(self, spec: ModelSpec, site: Site) -> None:
        super().__init__(spec, site)
        self.last_error = ""  # one line on the newest failure
        self._failures_in_a_row, self._has_worked = 0, False
        count, start_timeout_s = spec.settings.num_cpu, site.config.runtime.start_timeout_s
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

    def scores(self, batch: Batch) -> np.ndarray:
        rows = batch["row"] if "row" in batch else [{}] * len(batch)
        opened = batch["open_reasoning"] if "open_reasoning" in batch else [""] * len(batch)
        samples = zip(batch["prompt"], batch["response"], rows, opened, strict=True)
        futures = [self._threads.submit(self._call, *sample) for sample in samples]
        try:
            return np.array([self._record(future.result()) for future in futures], dtype=np.float32)
        finally:
            for future in futures:
                future.cancel()

    def close(self) -> None:
        for process in self._processes:
            process.close()
        self._threads.shutdown(cancel_futures=True)

    def _call(self, *sample: Any) -> Outcome:
        process = self._idle.get()  # there are as many as threads
        try:
            return process.call(*sample)
        finally:
            self._idle.put(process)

    def _record(self, outcome: Outcome) -> float:
        """Failures are counted across calls, because a chunk may hold a single row."""
        if not outcome.error:
            self._failures_in_a_row, self._has_worked = 0, True
            return outcome.score
        self.last_error = outcome.error.strip().splitlines()[-1]
        self._failures_in_a_row += 1
        group, limit = self.site.config.workflow.samples_per_prompt, self.site.config.runtime.sample_per_episode
        if not self._has_worked:
            limit = min(limit, PROMPTS_TO_GIVE_UP * group)
        if self._failures_in_a_row >= max(limit, 2 * group):
            count, self._failures_in_a_row = self._failures_in_a_row, 0
            raise RewardAlwaysFails(
                f"'{self.spec.name}' failed on {count} samples in a row. The last:\n{outcome.error}"
            )
        return outcome.score
