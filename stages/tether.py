"""A subprocess whose whole tree ends with its owner, even if the owner is killed and the child is stuck in C code."""

import os
import signal
import subprocess
from contextlib import suppress
from typing import Any


class TetheredProcess:
    """A shell leads the child's process group, and kills it when a pipe that only the owner holds is closed.

    Linux's parent-death signal would not do: it follows the spawning thread, and does not reach grandchildren.
    """

    def __init__(self, command: list[str], **options: Any) -> None:
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0
        )
        try:
            self._child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=self._guard.pid, **options)
        except BaseException:
            self._guard.communicate()
            raise
        self.pid = self._child.pid

    def exit_status(self, wait_s: float = 0.0) -> int | None:
        """None while it runs."""
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(wait_s)
        return self._child.returncode

    def kill(self) -> None:
        if self._guard.returncode is None:  # until it is reaped, no other group can have its id
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
            self.exit_status(wait_s=30)
