"""The owner's handle on one process that calls a reward. `serve.py` is the other end."""

import math
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.reduction import ForkingPickler
from typing import NamedTuple

from conf.schema import Config, ModelConfig
from stages.processes.failures import Cause
from stages.processes.managed import ManagedProcess
from stages.processes.output import CappedStderr, Output
from stages.rewards.samples import Answer, Sample, TrainerState


class _Request(NamedTuple):
    ticket: int
    size: int
    deadline: float


class RewardProcess:
    """Starts at once and loads in the background. After a crash or a time-out it starts again.

    One thread at a time may use it, and any may close it.
    """

    def __init__(self, settings: ModelConfig, config: Config) -> None:
        self._settings, self._config = settings, config
        self._lock = threading.Lock()
        self._closed = self._loaded = False
        self.batched = self.concurrent = False  # known once it has loaded
        self._last_id = 0  # loading is request 0
        self.in_flight: dict[int, _Request] = {}
        self._output = Output(CappedStderr("A reward's process").write)
        self._start()

    def wait_until_loaded(self) -> None:
        """The function's imports do not count against a sample's time limit."""
        if self._loaded:
            return
        limit_s = self._config.runtime.start_timeout_s
        try:
            is_in_time = self._connection.poll(limit_s)
            reply = self._connection.recv()[1] if is_in_time else f"it passed the limit of {limit_s:g} s for loading"
        except (EOFError, OSError):
            reply = f"its process ended with status {self._process.exit_status(wait_s=1)}"
        if isinstance(reply, str):
            self._restart()
            raise RuntimeError(f"The reward did not load:\n{reply}")
        self._loaded, (self.batched, self.concurrent) = True, reply

    def call(self, samples: list[Sample], state: TrainerState) -> list[Answer]:
        self.send(0, samples, state)
        return self.receive()[0]

    def send(self, ticket: int, samples: list[Sample], state: TrainerState) -> None:
        """Never blocks: a process that is stuck reads nothing, and its deadline must still be kept."""
        if not self.in_flight and self._process.exit_status() is not None:
            self._restart()
        self.wait_until_loaded()
        self._last_id += 1
        self._sender.submit(self._connection.send_bytes, ForkingPickler.dumps((self._last_id, samples, state)))
        deadline = time.monotonic() + self._settings.call.timeout_s * len(samples)
        self.in_flight[self._last_id] = _Request(ticket, len(samples), deadline)

    def receive(self) -> dict[int, list[Answer]]:
        """The next reply, by its ticket. A crash or a time-out fails every request in flight."""
        first = min(self.in_flight.values(), key=lambda request: request.deadline)
        try:
            while self._connection.poll(max(first.deadline - time.monotonic(), 0)):
                request_id, answers = self._connection.recv()
                if request := self.in_flight.pop(request_id, None):
                    return {request.ticket: answers}
        except (EOFError, OSError):
            error = f"its process ended with status {self._process.exit_status(wait_s=1)}"
            return self._fail_all(Answer(math.nan, error, killed=True, crashed=True))
        limit = f"{self._settings.call.timeout_s:g} s for {'one' if first.size == 1 else 'each'} sample"
        cause: Cause = "unclear" if self._settings.url else "sample"
        return self._fail_all(
            Answer(math.nan, f"it was killed at the limit of {limit} (call.timeout_s)", cause, killed=True)
        )

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._process.kill()
            self._sender.shutdown(cancel_futures=True)
            self._output.close()

    def _fail_all(self, failure: Answer) -> dict[int, list[Answer]]:
        requests, self.in_flight = self.in_flight.values(), {}
        self._restart()
        return {request.ticket: [failure] * request.size for request in requests}

    def _restart(self) -> None:
        with self._lock:
            if self._closed:
                raise RuntimeError("the reward's process was closed")
            self._process.kill()
            self._sender.shutdown(cancel_futures=True)
            self._connection.close()
            self._start()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = ManagedProcess(
                [sys.executable, "-P", "-u", "-m", "stages.rewards.serve", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdout=self._output.descriptor,
                stderr=self._output.descriptor,
            )
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="reward-sender")
        self._sender.submit(self._connection.send, (self._settings, self._config))
        self._loaded = False
