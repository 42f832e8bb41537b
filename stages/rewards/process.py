"""One process that calls a reward function, and its owner's handle on it."""

import asyncio
import inspect
import math
import os
import sys
import threading
import time
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from conf.schema import ModelConfig
from stages.processes.managed import ManagedProcess
from stages.rewards.functions import load_reward
from stages.rewards.outage import Cause, ServiceError, cause_of


class Outcome(NamedTuple):
    score: float
    error: str = ""  # why the score is NaN: a traceback or a sentence
    cause: Cause = "sample"
    retry_after_s: float = 0.0


class RewardProcess:
    """Starts at once and loads in the background. After a crash or a time-out it starts again."""

    def __init__(self, settings: ModelConfig, start_timeout_s: float) -> None:
        self._settings, self._start_timeout_s = settings, start_timeout_s
        self._lock = threading.Lock()
        self._closed = self._loaded = False
        self._request = 0  # the id that the next reply must carry. Loading is request 0
        self._start()

    def wait_until_loaded(self) -> None:
        """The function's imports do not count against a sample's time limit."""
        if not self._loaded:
            error = self._receive(self._start_timeout_s, "loading").error
            if error:
                raise RuntimeError(f"The reward did not load:\n{error}")
            self._loaded = True

    def call(self, *sample: Any) -> Outcome:
        if self._process.exit_status() is not None:
            self._restart()
        self.wait_until_loaded()
        self._request += 1
        try:
            self._connection.send((self._request, *sample))
        except OSError:
            return self._lost()
        return self._receive(self._settings.call.timeout_s, "one sample (call.timeout_s)")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._process.kill()

    def _receive(self, timeout_s: float, what: str) -> Outcome:
        deadline = time.monotonic() + timeout_s
        try:
            while self._connection.poll(max(deadline - time.monotonic(), 0)):
                request, reply = self._connection.recv()
                if request == self._request:
                    return Outcome(*reply)
        except (EOFError, OSError):
            return self._lost()
        self._restart()
        cause: Cause = "unclear" if self._settings.url else "sample"
        return Outcome(math.nan, f"it was killed at the limit of {timeout_s:g} s for {what}", cause)

    def _lost(self) -> Outcome:
        status = self._process.exit_status(wait_s=1)
        self._restart()
        return Outcome(math.nan, f"its process ended with status {status}")

    def _restart(self) -> None:
        with self._lock:
            if self._closed:
                raise RuntimeError("the reward's process was closed")
            self._process.kill()
            self._connection.close()
            self._start()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = ManagedProcess(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        self._connection.send(self._settings)
        self._loaded, self._request = False, 0


def serve(connection: Connection) -> None:
    """The first reply says whether the function loaded, and each later one answers the sample with its id."""
    pid = os.getpid()
    os.register_at_fork(after_in_child=connection.close)

    def reply(request: int, outcome: Outcome) -> None:
        if os.getpid() != pid:  # the function has forked, and its child has returned or raised
            print(outcome.error, end="", file=sys.stderr)
            os._exit(1 if outcome.error else 0)
        connection.send((request, tuple(outcome)))

    try:
        reward = load_reward(connection.recv())
    except Exception:
        return reply(0, Outcome(math.nan, traceback.format_exc()))
    reply(0, Outcome(0.0))
    with asyncio.Runner() as runner:
        while True:
            request, *sample, open_reasoning = connection.recv()
            try:
                result = reward(*sample, open_reasoning=open_reasoning)
                outcome = Outcome(_as_score(runner.run(result) if inspect.iscoroutine(result) else result))
            except ServiceError as error:
                outcome = Outcome(math.nan, str(error), error.cause, error.retry_after_s)
            except Exception as error:
                outcome = Outcome(math.nan, traceback.format_exc(), cause_of(error))
            reply(request, outcome)


def _as_score(result: Any) -> float:
    if not hasattr(result, "__float__") or not abs(float(result)) < 3.4e38:  # scores are float32
        raise ValueError(f"the reward is {result!r:.200}, which is not a finite number")
    return float(result)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)  # a program that the function runs must not hold the pipe open
    serve(Connection(int(sys.argv[1])))
