"""A `RewardPool` spreads a chunk's calls over a reward's processes, and finds out whose fault a failure is."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import SimpleQueue

from conf.schema import Config, ModelConfig
from stages.processes.session import MakeRunner
from stages.rewards.process import RewardProcess
from stages.rewards.samples import Answer, Sample, TrainerState

NOT_SENT = Answer(math.nan, "it was not sent", "away")
IN_DOUBT = ("unclear", "rejected")
Samples = list[Sample]  # of one call


class RewardPool:
    """A concurrent reward gets many calls at once. A call that fails among them is then repeated alone."""

    def __init__(self, name: str, settings: ModelConfig, config: Config, make_runner: MakeRunner) -> None:
        self._most_in_flight = settings.call.concurrency
        self._in_flight = settings.call.concurrency  # for each process. It shrinks while the reward is overloaded
        self._state = TrainerState()
        self._unreached_in_a_row = 0
        self.control: Samples | None = None  # a call that was answered, to find out whether the reward still answers
        self._threads = ThreadPoolExecutor(settings.num_cpu, thread_name_prefix=f"reward-{name}")
        self._processes = [RewardProcess(settings, config, make_runner) for _ in range(settings.num_cpu)]
        self._idle: SimpleQueue[RewardProcess] = SimpleQueue()
        try:
            for process in self._processes:
                process.wait_until_loaded()
                self._idle.put(process)
        except BaseException:
            self.close()
            raise
        self.batched, self._concurrent = self._processes[0].batched, self._processes[0].concurrent

    @property
    def was_unreached(self) -> bool:
        return self._unreached_in_a_row > 0

    def answers(self, calls: list[Samples], state: TrainerState) -> Generator[list[Answer], None, None]:
        """Yield the answers in the order of `calls`. Closing the iterator drops the calls that have not begun."""
        self._state, self._unreached_in_a_row = state, 0
        crowded = self._all_at_once(calls) if self._concurrent and self._in_flight > 1 else {}
        is_away = any(answers[0].cause == "away" for answers in crowded.values())
        settled = {index: answers for index, answers in crowded.items() if not _is_in_doubt(answers[0])}
        self._unreached_in_a_row = len(self._processes) + 1 if is_away else 0
        unsettled = [index for index in range(len(calls)) if index not in settled]
        alone = {index: self._threads.submit(self._answer, calls[index]) for index in unsettled}
        was_overloaded = is_away
        try:
            for index in range(len(calls)):
                answers = settled.get(index) or alone[index].result()
                was_the_samples_fault = answers[0].error and answers[0].cause == "sample"
                was_overloaded |= index in crowded and index not in settled and not was_the_samples_fault
                yield answers
        finally:
            for future in alone.values():
                future.cancel()
        grown = min(self._in_flight + self._in_flight // 4 + 1, self._most_in_flight)
        self._in_flight = max(self._in_flight // 2, 1) if was_overloaded or self.was_unreached else grown

    def close(self) -> None:
        for process in self._processes:
            process.close()
        self._threads.shutdown(cancel_futures=True)

    def _all_at_once(self, calls: list[Samples]) -> dict[int, list[Answer]]:
        """Send calls until the reward is away, or as many in a row are in doubt as may be in flight."""
        waiting, replies = deque(enumerate(calls)), {}
        limit = min(self._in_flight, math.ceil(len(calls) / len(self._processes)))

        def feed() -> None:
            with self._process() as process:
                while waiting or process.in_flight:
                    with suppress(IndexError):  # another thread has taken the last
                        while len(process.in_flight) < limit:
                            process.send(*waiting.popleft(), self._state)
                    for index, answers in (process.receive() if process.in_flight else {}).items():
                        replies[index] = answers
                        self._unreached_in_a_row = self._unreached_in_a_row + 1 if _is_in_doubt(answers[0]) else 0
                        if not answers[0].error:
                            self.control = calls[index]
                        if answers[0].cause == "away" or self._unreached_in_a_row >= limit:
                            waiting.clear()

        for future in [self._threads.submit(feed) for _ in self._processes]:
            future.result()
        return replies

    def _answer(self, call: Samples) -> list[Answer]:
        if self._unreached_in_a_row > len(self._processes):  # each would take its time to fail the same way
            return [NOT_SENT] * len(call)
        answers = self._call(call)
        if answers[0].crashed:  # something else than this sample may have ended the process
            answers = self._call(call)
        if answers[0].cause == "rejected" and self.control is None:
            answers = [replace(answer, cause="sample") for answer in answers]
        if answers[0].cause in IN_DOUBT and self._answers_the_control():
            answers = self._call(call)  # an outage may have just ended
            if answers[0].cause in IN_DOUBT and self._answers_the_control():
                answers = [replace(answer, cause="sample") for answer in answers]
        self._unreached_in_a_row = 0 if answers[0].cause == "sample" else self._unreached_in_a_row + 1
        if not answers[0].error:
            self.control = call
        return answers

    def _answers_the_control(self) -> bool:
        return self.control is not None and not self._call(self.control)[0].error

    def _call(self, call: Samples) -> list[Answer]:
        with self._process() as process:
            return process.call(call, self._state)

    @contextmanager
    def _process(self) -> Iterator[RewardProcess]:
        process = self._idle.get()  # there are as many as threads
        try:
            yield process
        finally:
            self._idle.put(process)


def _is_in_doubt(answer: Answer) -> bool:
    """Return whether the other calls in flight, or an outage, may be why the call failed."""
    return answer.killed or answer.cause in IN_DOUBT
