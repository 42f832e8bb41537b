"""A `RewardPool` spreads a chunk's calls over a reward's processes, and finds out whose fault a failure is."""

import math
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

from conf.schema import Config, ModelConfig
from stages.processes.failures import Cause
from stages.processes.local import CappedStderr
from stages.processes.session import Job, MakeRunner, SessionEnded
from stages.rewards.reward import Answer, Sample, TrainerState

NOT_SENT = Answer(math.nan, "it was not sent", "away")
IN_DOUBT = ("unclear", "rejected")
Samples = list[Sample]  # of one call


class _InFlight(NamedTuple):
    size: int
    deadline: float


class RewardProcess:
    """A `RewardProcess` starts at once and loads in the background. After a crash or a time-out it starts again.

    One thread at a time may use it, and any thread may close it. `serve.py` is the other end.
    """

    def __init__(self, settings: ModelConfig, config: Config, make_runner: MakeRunner) -> None:
        self._settings, self._start_timeout_s = settings, config.runtime.start_timeout_s
        self._lock = threading.Lock()
        self._closed = self._loaded = False
        self.batched = self.concurrent = self._keeps_time = False  # known once it has loaded
        self.in_flight: dict[int, _InFlight] = {}  # by ticket
        job = Job("stages.rewards.serve:RewardServer", (settings, config))
        self._runner = make_runner(job, CappedStderr("A reward's process").write)
        self._session = self._runner.open()

    def wait_until_loaded(self) -> None:
        """Wait for the function's imports, which do not count against a sample's time limit."""
        if self._loaded:
            return
        try:
            reply = self._session.receive(self._start_timeout_s)
        except TimeoutError:
            reply = f"it passed the limit of {self._start_timeout_s:g} s for loading"
        except SessionEnded as ended:
            reply = str(ended)
        if isinstance(reply, str):
            self._restart()
            raise RuntimeError(f"The reward did not load:\n{reply}")
        self._loaded, (self.batched, self.concurrent, self._keeps_time) = True, reply

    def call(self, samples: list[Sample], state: TrainerState) -> list[Answer]:
        self.send(0, samples, state)
        return self.receive()[0]

    def send(self, ticket: int, samples: list[Sample], state: TrainerState) -> None:
        if not self.in_flight and self._session.has_ended:
            self._restart()
        self.wait_until_loaded()
        self._session.send((ticket, samples, state))
        deadline = math.inf if self._keeps_time else time.monotonic() + self._settings.call.timeout_s * len(samples)
        self.in_flight[ticket] = _InFlight(len(samples), deadline)

    def receive(self) -> dict[int, list[Answer]]:
        """Return the next reply under its ticket. A crash or a time-out fails every request in flight."""
        first = min(self.in_flight.values(), key=lambda request: request.deadline)
        cause: Cause
        try:
            ticket, answers = self._session.receive(first.deadline - time.monotonic())
        except SessionEnded as ended:
            cause = "away" if self._session.was_lost() else "sample"
            return self._fail_all(Answer(math.nan, str(ended), cause, killed=True, crashed=True))
        except TimeoutError:
            limit = f"{self._settings.call.timeout_s:g} s for {'one' if first.size == 1 else 'each'} sample"
            cause = "unclear" if self._settings.url else "sample"
            error = f"it was killed at the limit of {limit} (call.timeout_s)"
            return self._fail_all(Answer(math.nan, error, cause, killed=True))
        del self.in_flight[ticket]
        return {ticket: [Answer(**fields) for fields in answers]}

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._session.close()
            self._runner.close()

    def _fail_all(self, failure: Answer) -> dict[int, list[Answer]]:
        requests, self.in_flight = self.in_flight, {}
        self._restart()
        return {ticket: [failure] * request.size for ticket, request in requests.items()}

    def _restart(self) -> None:
        with self._lock:
            if self._closed:
                raise RuntimeError("the reward's process was closed")
            self._session.close()
            self._session, self._loaded = self._runner.open(), False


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
