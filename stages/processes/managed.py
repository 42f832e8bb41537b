"""A `ManagedProcess` ends with its owner, whole tree included, even if the owner is killed and the child is stuck."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any

import psutil

GUARD = Path(__file__).with_name("guard.py")
GUARD_TIMEOUT_S = 30.0


class ManagedProcess:
    """A guard starts the child, and kills all that descends from it when a socket that only the owner holds is closed.

    A process group would not do, since a grandchild can leave it. Nor would Linux's parent-death signal: it follows
    the spawning thread, and does not reach grandchildren.
    """

    def __init__(
        self, command: list[str], env: Mapping[str, str] | None = None, pass_fds: Sequence[int] = (), **options: Any
    ) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._guard = subprocess.Popen(
                [sys.executable, "-I", "-S", GUARD],
                stdin=theirs.fileno(),
                pass_fds=pass_fds,
                process_group=0,
                **options,
            )
        self._status: Future[int] = Future()
        self._replies = self._socket.makefile("rb")
        try:
            self.pid = self._start(command, os.environ if env is None else env, pass_fds)
        except BaseException:
            self._replies.close()
            self._status.set_result(-signal.SIGKILL)
            self.kill()
            raise
        Thread(target=self._await_status, name="managed-process", daemon=True).start()

    def exit_status(self, wait_s: float = 0.0) -> int | None:
        """Return None while the child runs."""
        return self._status.result() if wait([self._status], wait_s).done else None

    def kill(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        with suppress(subprocess.TimeoutExpired):
            self._guard.wait(GUARD_TIMEOUT_S)
            self.exit_status(wait_s=GUARD_TIMEOUT_S)
        self._socket.close()

    def _start(self, command: list[str], env: Mapping[str, str], pass_fds: Sequence[int]) -> int:
        request = {"args": command, "env": dict(env), "pass_fds": list(pass_fds)}
        self._socket.settimeout(GUARD_TIMEOUT_S)
        self._socket.sendall(json.dumps(request, default=os.fspath).encode() + b"\n")
        reply = json.loads(self._replies.readline() or '["its guard ended at once"]')
        self._socket.settimeout(None)
        if isinstance(reply, list):
            raise OSError(*reply)
        return int(reply)

    def _await_status(self) -> None:
        status = -signal.SIGKILL  # the child ends with a guard that is killed
        with suppress(OSError, ValueError), self._replies:
            status = int(self._replies.readline())
        self._status.set_result(status)


def child_environment(**variables: str) -> dict[str, str]:
    """Return the environment for a `python -P` that finds the same modules as this process."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **variables}


def kill_tree(root: psutil.Process) -> None:
    """Kill `root`, which may be this process, with its descendants and the process group that it leads."""
    tree = []
    with suppress(ChildProcessError, psutil.Error):
        if root.pid == os.getpid():
            os.waitpid(-1, os.WNOHANG)  # it raises if there is no child, which saves the search
        tree = [root, *root.children(recursive=True)]  # a descendant may have left the group
    for process in tree:
        if process.pid != os.getpid():
            with suppress(psutil.Error):
                process.kill()
    with suppress(OSError):
        os.killpg(root.pid, signal.SIGKILL)  # the group outlives a leader that has crashed
