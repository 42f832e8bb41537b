"""A `RewardProcess` is the owner's handle on one process that calls a reward. `serve.py` is the other end."""

import math
import threading
import time
from typing import NamedTuple

from conf.schema import Config, ModelConfig
from stages.processes.failures import Cause
from stages.processes.output import CappedStderr
from stages.processes.session import Job, MakeRunner, SessionEnded
from stages.rewards.samples import Answer, Sample, TrainerState


class _InFlight(NamedTuple):
    size: int
    deadline: float


class RewardProcess:
    """A `RewardProcess` starts at once and loads in the background. After a crash or a time-out it starts again.

    One thread at a time may use it, and any thread may close it.
    """

    def __init__(self, settings: ModelConfig, config: Config, make_runner: MakeRunner) -> None:
        self._settings, self._start_timeout_s = settings, config.runtime.start_timeout_s
        self._lock = threading.Lock()
        self._closed = self._loaded = False
        self.batched = self.concurrent = False  # known once it has loaded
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
        self._loaded, (self.batched, self.concurrent) = True, reply

    def call(self, samples: list[Sample], state: TrainerState) -> list[Answer]:
        self.send(0, samples, state)
        return self.receive()[0]

    def send(self, ticket: int, samples: list[Sample], state: TrainerState) -> None:
        if not self.in_flight and self._session.has_ended:
            self._restart()
        self.wait_until_loaded()
        self._session.send((ticket, samples, state))
        deadline = time.monotonic() + self._settings.call.timeout_s * len(samples)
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
