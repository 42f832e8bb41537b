"""These runners run a job on this machine, in a new process or a cheaper fork. Only so much of its output is kept."""

import asyncio
import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from stages.processes.managed import ManagedProcess, child_environment, kill_tree
from stages.processes.session import READ_BYTES, Job, Printer, Session

FORK_SERVER = "stages.processes.forking:ForkServer"
LAST_WORDS_S = 2.0
LARGEST_LOG = 4 * 2**20  # bytes


class LocalSession(Session):
    def __init__(self, job: Job, output: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, *job.python_arguments(theirs.fileno(), theirs.fileno())]
            self.process = ManagedProcess(command, child_environment(), [theirs.fileno()], stdout=output, stderr=output)
        super().__init__(ours, job.is_trusted)
        self.send(job.arguments)

    def exit_status(self, wait_s: float = 0.0) -> int | None:
        return self.process.exit_status(wait_s)

    def hand_over(self, stream: socket.socket, timeout_s: float) -> None:
        """Pass `stream` to the session's process, after the requests that are queued."""
        self._stream.settimeout(timeout_s)
        self._stream.sendall(self._unsent)
        self._unsent.clear()
        socket.send_fds(self._stream, [b"f"], [stream.fileno()])

    def _kill(self, gently: bool) -> None:
        self.process.kill()


class LocalRunner:
    def __init__(self, job: Job, printer: Printer) -> None:
        self._job, (reading, writing) = job, os.pipe()
        self._output = open(writing, "wb")  # noqa: SIM115
        self._printing = threading.Thread(target=_print, args=(reading, printer), name="output", daemon=True)
        self._printing.start()

    def open(self) -> LocalSession:
        return LocalSession(self._job, self._output.fileno())

    def close(self) -> None:
        self._output.close()
        self._printing.join(LAST_WORDS_S)


class ForkedSession(Session):
    def __init__(self, stream: socket.socket, fork_server: Session) -> None:
        super().__init__(stream)
        self._fork_server, self._pid = fork_server, 0
        self._process: psutil.Process | None = None

    def was_lost(self) -> bool:
        return self._fork_server.exit_status() is not None

    async def stream(self) -> socket.socket:
        """Return the stream once the fork runs, for a relay to use in place of `call`. Raise `EOFError` if it ends."""
        while not self._pid:
            self._take(await asyncio.get_running_loop().sock_recv(self._stream, READ_BYTES))
        return self._stream

    def _take(self, data: bytes) -> None:
        super()._take(data)
        if not self._pid and self._replies:
            self._pid = self._replies.popleft()  # a fork sends its id before it runs the job
            with suppress(psutil.Error):
                self._process = psutil.Process(self._pid)

    def _kill(self, gently: bool) -> None:
        if self._process and not gently:  # an idle fork kills its own tree when the stream ends
            kill_tree(self._process)


class ForkingRunner:
    """A `ForkingRunner` keeps a `ForkServer` running, which forks a process for each session."""

    def __init__(self, job: Job, printer: Printer, timeout_s: float) -> None:
        self._local = LocalRunner(Job(FORK_SERVER, (job,)), printer)
        self._timeout_s, self._lock = timeout_s, threading.Lock()
        self.fork_server = self._local.open()

    def open(self) -> ForkedSession:
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self.fork_server.has_ended:
                self.fork_server.close()
                self.fork_server = self._local.open()
            self.fork_server.hand_over(theirs, self._timeout_s)
            return ForkedSession(ours, self.fork_server)

    def close(self) -> None:
        self.fork_server.close()
        self._local.close()


def _print(descriptor: int, printer: Printer) -> None:
    with open(descriptor, "rb", buffering=0) as pipe:
        while text := pipe.read(2**16):
            with suppress(OSError):  # if nobody read on, users' code would block as it prints
                printer(text)


def append_to_log(file: Path, text: bytes) -> None:
    with open(file, "ab") as log:
        if log.tell() + len(text) > LARGEST_LOG:
            rotate_log(file, LARGEST_LOG)
        log.write(text)


def rotate_log(file: Path, kept_bytes: int) -> None:
    """Move the log's last `kept_bytes` to `NAME.1`. The file is emptied in place, since others may have it open."""
    with suppress(OSError), open(file, "rb+") as log:
        log.seek(max(file.stat().st_size - kept_bytes, 0))
        Path(f"{file}.1").write_bytes(log.read())
        log.truncate(0)


class CappedStderr:
    """`CappedStderr` passes the first `LARGEST_LOG` bytes on to standard error, and says that it drops the rest."""

    def __init__(self, source: str) -> None:
        self._source, self._left = source, LARGEST_LOG

    def write(self, text: bytes) -> None:
        if self._left <= 0:
            return
        self._left -= len(text)
        if self._left <= 0:
            text += f"\n[{self._source} has printed {LARGEST_LOG >> 20} MiB. The rest is dropped.]\n".encode()
        os.write(2, text)
