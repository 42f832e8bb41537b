"""Rewards, rollouts and the tokenizer all call code in another process through this protocol.

A `Runner` starts a `Job` and returns a `Session`. It has to offer only a byte stream to the job's process, and a way
to end that process with all that it has started. The job's server sees the other end of the stream as a `Channel`.
"""

import asyncio
import json
import os
import pickle
import select
import socket
import struct
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol

HEADER = struct.Struct("!Q")  # the size of the message that follows it
LONGEST_REPLY = 2**27  # bytes
READ_BYTES = 2**18
Printer = Callable[[bytes], None]  # takes what a job prints


class Job(NamedTuple):
    """A session's process runs `server(*arguments).serve(channel)`."""

    server: str  # `module:Class`
    arguments: tuple[Any, ...]  # the stream's first message, since a command line is public
    is_trusted: bool = False  # its replies are pickles. Any other job's are JSON, which cannot run code in the owner

    def python_arguments(self, reading: int, writing: int) -> list[str]:
        return ["-P", "-u", "-m", "stages.processes", self.server, str(reading), str(writing)]


class SessionEnded(Exception):
    """A session's process has crashed, or has written something that is no reply."""


class Session(ABC):
    """A `Session` is the owner's end of the stream. One thread at a time may call it, and any thread may close it."""

    def __init__(self, stream: socket.socket, is_trusted: bool = False) -> None:
        stream.setblocking(False)
        self._stream, self._is_trusted = stream, is_trusted
        self._unsent, self._unread = bytearray(), bytearray()
        self._replies: deque[Any] = deque()

    @abstractmethod
    def _kill(self, gently: bool) -> None:
        """End the process and all that it has started."""

    def exit_status(self, wait_s: float = 0.0) -> int | None:
        """Return None while the process runs, or if the runner cannot tell."""
        return None

    def was_lost(self) -> bool:
        """Return whether the process ended because its host did, so that no call is to blame."""
        return False

    async def address_of(self, host: str, port: int) -> tuple[str, int]:
        """Return where the process reaches a server that listens on the owner's loopback, or raise `OSError`."""
        return host, port

    @property
    def is_closed(self) -> bool:
        return self._stream.fileno() < 0

    @property
    def has_ended(self) -> bool:
        return self.is_closed or self.exit_status() is not None

    def close(self, gently: bool = False) -> None:
        """End the session. `gently` says that the server is idle, so a runner may leave it to end by itself."""
        if not self.is_closed:
            self._kill(gently)
            self._stream.close()

    def call(self, request: Any, timeout_s: float) -> Any:
        self.send(request)
        return self.receive(timeout_s)

    async def call_async(self, request: Any, timeout_s: float | None) -> Any:
        """Do what `call` does, without blocking the event loop."""
        loop = asyncio.get_running_loop()
        self.send(request)
        with self._closing_on_error():
            async with asyncio.timeout(timeout_s):
                await loop.sock_sendall(self._stream, bytes(self._unsent))
                self._unsent.clear()
                while not self._replies:
                    self._take(await loop.sock_recv(self._stream, READ_BYTES))
        return self._replies.popleft()

    def send(self, request: Any) -> None:
        """Queue a request. This never blocks: a stuck process reads nothing, and its deadline must still be kept."""
        message = pickle.dumps(request)
        self._unsent += HEADER.pack(len(message)) + message
        self._flush()

    def receive(self, timeout_s: float) -> Any:
        """Return the next reply, or close the session and raise `TimeoutError` or `SessionEnded`."""
        deadline, poller = time.monotonic() + timeout_s, select.poll()
        with self._closing_on_error():
            while not self._replies:
                self._flush()
                poller.register(self._stream, select.POLLIN | select.POLLOUT if self._unsent else select.POLLIN)
                left_s = max(deadline - time.monotonic(), 0)
                poller.poll(min(left_s, 3600) * 1000)
                try:
                    self._take(self._stream.recv(READ_BYTES))
                except BlockingIOError:
                    if not left_s:
                        raise TimeoutError from None
        return self._replies.popleft()

    def _flush(self) -> None:
        with suppress(OSError):  # the stream is full, or it has ended, which the next read finds
            while self._unsent:
                del self._unsent[: self._stream.send(self._unsent)]

    def _take(self, data: bytes) -> None:
        if not data:
            raise EOFError
        self._unread += data
        while len(self._unread) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self._unread)[0]
            if end > LONGEST_REPLY and not self._is_trusted:
                raise ValueError("the reply is too long")
            if len(self._unread) < end:
                return
            decode = pickle.loads if self._is_trusted else json.loads
            self._replies.append(decode(self._unread[HEADER.size : end]))
            del self._unread[:end]

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """Close the session after any error, so that a late reply is never taken for the next one."""
        try:
            yield
        except BaseException as error:
            has_ended = isinstance(error, EOFError | OSError | ValueError) and not isinstance(error, TimeoutError)
            status = self.exit_status(wait_s=1) if has_ended else None
            self.close()
            if has_ended:
                raise SessionEnded(f"its process ended with status {status}") from None
            raise


class Runner(Protocol):
    """A `Runner` is made from a `Job` and a `Printer`, and decides where that job runs."""

    def open(self) -> Session:
        """Start a process for the job, without waiting for it to load. Raise `OSError` if none can be started."""

    def close(self) -> None:
        """Release what the runner holds. Its sessions are closed first."""


MakeRunner = Callable[[Job, Printer], Runner]


class Channel:
    """A `Channel` is the server's end of the stream. It takes over the two descriptors."""

    def __init__(self, reading: int, writing: int) -> None:
        # No program or fork that users' code starts may hold the stream open, or a crash would go unnoticed.
        self._reading, self._writing = open(os.dup(reading), "rb", 0), open(os.dup(writing), "wb")  # noqa: SIM115
        for descriptor in {reading, writing}:
            os.close(descriptor)
        os.register_at_fork(after_in_child=self._reading.close)
        os.register_at_fork(after_in_child=self._writing.raw.close)
        self._pid = os.getpid()

    @property
    def is_in_a_fork(self) -> bool:
        """Return whether users' code has forked this process, and the fork has returned to the server."""
        return os.getpid() != self._pid

    def fileno(self) -> int:
        return self._reading.fileno()

    def receive(self) -> Any:
        """Return the next request, or raise `EOFError` once the session is closed."""
        return pickle.loads(self._read(*HEADER.unpack(self._read(HEADER.size))))

    def send(self, reply: Any, as_pickle: bool = False) -> None:
        if self.is_in_a_fork:
            os._exit(0)
        message = pickle.dumps(reply) if as_pickle else json.dumps(reply).encode()
        self._writing.write(HEADER.pack(len(message)) + message)
        self._writing.flush()

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            more = self._reading.read(min(size - len(data), READ_BYTES))
            if not more:
                raise EOFError
            data += more
        return data
