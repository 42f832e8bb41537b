"""A `SupervisedSandbox` has `inside/init.py` as its process 1, which starts its programs and keeps its limits."""

import marshal
import socket
import subprocess
import threading
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from os import close, pipe
from typing import Any, cast

from conf.schema.sandbox import SandboxConfig
from stages.sandbox.base import Limit, SandboxAway, machine_faults_as_outages, program_environment
from stages.sandbox.inside import source_of
from stages.sandbox.piped import ANSWER_S, START_S, PipedSandbox, Process

MARSHAL_VERSION = 4  # an image's Python may be older


class SupervisedSandbox(PipedSandbox):
    advice = ""  # for a sandbox that does not start

    def __init__(self, settings: SandboxConfig) -> None:
        super().__init__(settings)
        self._lock = threading.Lock()
        self._init, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._init.settimeout(START_S)
        self._engine: subprocess.Popen[bytes] | None = None
        limits = {name: getattr(settings, name) for name in ("memory_mb", "processes", "disk_mb")}
        given = limits | self.init_options(), self.variables() | program_environment(settings)
        try:
            with self._theirs:
                self._init.send(marshal.dumps(given, MARSHAL_VERSION))
                self.launch()
            if not self._init.recv(16):
                raise ConnectionResetError
        except (OSError, ValueError) as error:
            raise SandboxAway(f"{self._stop() or error}\n{self.advice}".strip()) from None
        except BaseException:
            self._stop()
            raise
        self._init.settimeout(ANSWER_S)

    @abstractmethod
    def launch(self) -> None:
        """Start the sandbox with `spawn`."""

    def init_options(self) -> dict[str, bool]:
        return {}

    def variables(self) -> dict[str, str]:
        return {}

    def spawn(self, engine: Sequence[str], python: str, **options: Any) -> None:
        """Run process 1 under the command `engine`. Its own session keeps a terminal's Ctrl-C from it."""
        self._engine = subprocess.Popen(
            [*engine, python, "-I", "-S", "-c", source_of("init.py")],
            stdin=self._theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
            **options,
        )

    def start(self, command: list[str]) -> Process:
        with machine_faults_as_outages():
            (read_in, stdin), (stdout, write_out), (stderr, write_error) = pipe(), pipe(), pipe()
            ours, theirs = socket.socketpair()
        handed = [read_in, write_out, write_error, theirs.detach()]
        try:
            socket.send_fds(self._init, [marshal.dumps(command, MARSHAL_VERSION)], handed)
        except OSError as error:
            handed += [stdin, stdout, stderr, ours.detach()]
            raise SandboxAway(f"it has ended: {error}", "unclear") from None
        finally:
            for descriptor in handed:
                close(descriptor)
        return _Supervised(stdin, stdout, stderr, ours)

    def starved_s(self) -> float:
        with self._lock, suppress(OSError, ValueError):  # the program's own socket tells of a sandbox that has ended
            self._init.send(b"?")
            return int(self._init.recv(32)) / 1e9
        return 0.0

    def close(self) -> None:
        super().close()
        self._stop()

    def _stop(self) -> str:
        """End the sandbox, wait until its last process has gone, and return what the engine has printed."""
        with suppress(OSError):
            self._init.shutdown(socket.SHUT_RDWR)  # a fork of this process may hold the socket too
        self._init.close()
        engine, self._engine = self._engine, None
        if not engine:
            return ""
        with engine:
            assert engine.stderr
            return engine.stderr.read().decode(errors="replace").strip()


class _Supervised(Process):
    def __init__(self, stdin: int, stdout: int, stderr: int, status: socket.socket) -> None:
        self.stdin, self.stdout, self.stderr, self.ended = stdin, stdout, stderr, status.fileno()
        self._status = status

    def kill(self) -> None:
        self._status.shutdown(socket.SHUT_WR)

    def wait(self) -> tuple[int, Limit]:
        with self._status, suppress(OSError, ValueError):
            self._status.settimeout(ANSWER_S)
            status, _, limit = self._status.recv(64).decode().partition(" ")
            return int(status), cast(Limit, limit)
        raise SandboxAway("it ended while a program ran", "unclear")
