"""A `PipedSandbox` gives pipes to the programs that it starts. This module reads them within the limits."""

import os
import select
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing, suppress

from conf.schema.sandbox import SandboxConfig
from stages.sandbox.base import MB, Dialogue, Limit, ProgramEnded, Result, Sandbox

READ_BYTES = 2**16
START_S, ANSWER_S = 600.0, 60.0  # an image may have to be fetched. Later, a sandbox answers at once
MOST_STRETCH = 3  # a busy machine makes a time limit at most so many times as long


class Process(ABC):
    """A `Process` is a program in a sandbox. Its attributes are descriptors, of which `ended` turns readable."""

    stdin: int
    stdout: int
    stderr: int
    ended: int

    @abstractmethod
    def kill(self) -> None: ...

    @abstractmethod
    def wait(self) -> tuple[int, Limit]:
        """Return the exit status, and the limit at which the sandbox has stopped the program. Close `ended`."""


class PipedSandbox(Sandbox):
    def __init__(self, settings: SandboxConfig) -> None:
        super().__init__(settings)
        self._talking: list[Pipes] = []

    @abstractmethod
    def start(self, command: list[str]) -> Process: ...

    def starved_s(self) -> float:
        """Return how long the sandbox's programs have waited for a core so far. That time is not theirs."""
        return 0.0

    def run(self, command: list[str], stdin: bytes, timeout_s: float) -> Result:
        with closing(Pipes(self, command)) as pipes:
            result = pipes.exchange(stdin, timeout_s, is_last=True)
        assert result
        return result

    def talk(self, command: list[str]) -> Dialogue:
        self._talking.append(Pipes(self, command))
        return LiveDialogue(self, self._talking[-1])

    def close(self) -> None:
        while self._talking:
            self._talking.pop().close()


class Pipes:
    """`Pipes` feeds one program and collects what it prints, and never blocks on either."""

    def __init__(self, sandbox: PipedSandbox, command: list[str]) -> None:
        self._sandbox, self._process = sandbox, sandbox.start(command)
        self.stdout, self._stderr = bytearray(), bytearray()
        self._readable = {self._process.stdout: self.stdout, self._process.stderr: self._stderr}
        self._writable: int | None = self._process.stdin
        self._result: Result | None = None
        self._most_bytes = sandbox.settings.output_mb * MB
        for descriptor in (self._process.stdin, *self._readable):
            os.set_blocking(descriptor, False)

    def exchange(self, stdin: bytes, timeout_s: float, is_last: bool = False) -> Result | None:
        """Send `stdin`. Return how the program has ended, or None once it has printed a line, unless `is_last`."""
        unsent, left_s, searched = memoryview(stdin), _clock(self._sandbox, timeout_s), 0
        while is_last or self.stdout.find(b"\n", searched) < 0:
            if self._result:
                return self._result
            if is_last and not unsent:
                self._close_stdin()
            searched, wait_s = len(self.stdout), left_s()
            ready = self._poll(wait_s, wants_to_write=bool(unsent))
            if self._writable in ready:
                unsent = unsent[self._write(unsent) :]
            self._read()
            if self._is_flooded:
                self._end("output")
            elif self._process.ended in ready:
                self._end("")
            elif wait_s <= 0:
                self._end("time")
        return None

    def close(self) -> None:
        self._close_stdin()
        if not self._result:
            with suppress(Exception):  # the sandbox may have gone, and nobody needs this result
                self._end("time")
        for descriptor in self._readable:  # a job in the background would die of a pipe that nobody reads
            threading.Thread(target=_discard, args=(descriptor, self._most_bytes), daemon=True).start()
        self._readable = {}

    @property
    def _is_flooded(self) -> bool:
        return len(self.stdout) + len(self._stderr) > self._most_bytes

    def _poll(self, wait_s: float, wants_to_write: bool) -> set[int]:
        poller = select.poll()
        for descriptor in (*self._readable, self._process.ended):
            poller.register(descriptor, select.POLLIN)
        if wants_to_write and self._writable is not None:
            poller.register(self._writable, select.POLLOUT)
        return {descriptor for descriptor, _ in poller.poll(min(max(wait_s, 0), 3600) * 1000)}

    def _write(self, data: memoryview) -> int:
        try:
            return os.write(self._process.stdin, data[:READ_BYTES])
        except BlockingIOError:
            return 0
        except BrokenPipeError:  # a program need not read all of its input
            return len(data)

    def _read(self) -> None:
        for descriptor, collected in list(self._readable.items()):
            with suppress(BlockingIOError):
                while not self._is_flooded:
                    data = os.read(descriptor, READ_BYTES)
                    if not data:
                        del self._readable[descriptor]
                        os.close(descriptor)
                        break
                    collected += data

    def _end(self, limit: Limit) -> None:
        self._result = Result(-1, limit=limit)  # so that a `wait` which raises is not repeated
        if limit:
            self._process.kill()
        status, of_the_sandbox = self._process.wait()
        self._read()
        limit = of_the_sandbox or limit or ("output" if self._is_flooded else "")
        self._result = Result(status, bytes(self.stdout), bytes(self._stderr), limit)

    def _close_stdin(self) -> None:
        if self._writable is not None:
            os.close(self._writable)
            self._writable = None


class LiveDialogue(Dialogue):
    """A `LiveDialogue` keeps its program running until the sandbox is closed."""

    replays = False

    def __init__(self, sandbox: PipedSandbox, pipes: Pipes) -> None:
        self._starved_s, self._pipes = sandbox.starved_s, pipes

    def ask(self, line: bytes, timeout_s: float) -> bytes:
        began = time.monotonic() - self._starved_s()
        if result := self._pipes.exchange(line + b"\n", timeout_s):
            raise ProgramEnded(result.ending)
        self.last_s = time.monotonic() - self._starved_s() - began
        answer = bytes(self._pipes.stdout[: self._pipes.stdout.index(b"\n")])
        del self._pipes.stdout[: len(answer) + 1]
        return answer


def _clock(sandbox: PipedSandbox, timeout_s: float) -> Callable[[], float]:
    """Return a function that tells the seconds left, so that a right program does not fail on a busy machine."""
    began, starved_before, granted_s = time.monotonic(), sandbox.starved_s(), timeout_s

    def left_s() -> float:
        nonlocal granted_s
        if time.monotonic() - began >= granted_s:
            granted_s = min(timeout_s + sandbox.starved_s() - starved_before, timeout_s * MOST_STRETCH)
        return began + granted_s - time.monotonic()

    return left_s


def _discard(descriptor: int, most_bytes: int) -> None:
    os.set_blocking(descriptor, True)
    with open(descriptor, "rb", buffering=0) as pipe:
        while most_bytes > 0 and (data := pipe.read(READ_BYTES)):
            most_bytes -= len(data)
