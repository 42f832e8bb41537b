"""`Ranks` are child processes, one for each GPU, that call functions by name. They end with this process."""

import faulthandler
import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from stages.processes.managed import ManagedProcess

ROOT = Path(__file__).resolve().parents[1]
SHOWN_LINES = 25
# The checks reach no network, and listen only on loopback.
VARIABLES = {"HF_HUB_OFFLINE": "1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
SHOWN_FRAMES = 8


class RankFailure(Exception):
    """A rank raised, died or did not answer. The message is one line, and `details` has a traceback or a log's end."""

    def __init__(self, message: str, details: str) -> None:
        super().__init__(message)
        self.details = details


class NoAnswer(RankFailure):
    """A rank was still at work when its time ended."""


class Ranks:
    def __init__(self, size: int) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rota-check-", ignore_cleanup_errors=True)
        # With TMPDIR in this folder, the files of a rank that is killed are removed too.
        variables = os.environ | VARIABLES | {"TMPDIR": self._folder.name}
        self._pipes: list[Connection] = []
        self._processes: list[ManagedProcess] = []
        for rank in range(size):
            ours, theirs = Pipe()
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            with theirs, self._log(rank).open("w") as log:
                process = ManagedProcess(
                    command, variables, [theirs.fileno()], cwd=ROOT, stdout=log, stderr=subprocess.STDOUT
                )
            self._pipes.append(ours)
            self._processes.append(process)

    def join(self, limit_s: float) -> None:
        """Give each rank its GPU, and join them in torch's default process group."""
        deadline = time.monotonic() + limit_s
        self._send(0, "stages.distributed.process_group:open_store", {"host": "127.0.0.1"})
        (port,) = self._answers([0], deadline)
        size = len(self._pipes)
        for rank in range(size):
            self._send(rank, "gpu_check.on_gpu.probe:join", {"port": port, "rank": rank, "size": size})
        self._answers(list(range(size)), deadline)

    def call(self, function: str, arguments: dict[str, Any], limit_s: float) -> list[Any]:
        """Return what `module:name` returns on each rank. After a `RankFailure` the ranks can only be closed."""
        ranks = list(range(len(self._pipes)))
        for rank in ranks:
            self._send(rank, function, arguments)
        return self._answers(ranks, time.monotonic() + limit_s)

    def close(self) -> None:
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            pipe.close()
        self._folder.cleanup()

    def _send(self, rank: int, function: str, arguments: dict[str, Any]) -> None:
        with suppress(OSError):  # a rank that has died is reported when its answer is due
            self._pipes[rank].send((function, arguments))

    def _answers(self, ranks: list[int], deadline: float) -> list[Any]:
        results: dict[int, Any] = {}
        while waiting := [rank for rank in ranks if rank not in results]:
            ready = wait([self._pipes[rank] for rank in waiting], max(deadline - time.monotonic(), 0))
            if not ready:
                raise NoAnswer("no answer", self._stacks(waiting[0]))
            rank = next(rank for rank in waiting if self._pipes[rank] in ready)
            try:
                failure, results[rank] = self._pipes[rank].recv()
            except (EOFError, OSError):
                raise RankFailure(self._how_it_ended(rank), self._log_end(rank)) from None
            if failure:
                raise RankFailure(*failure)
        return [results[rank] for rank in ranks]

    def _stacks(self, rank: int) -> str:
        """Have a rank write where each of its threads stands, and return that."""
        written = self._log(rank).stat().st_size
        with suppress(ProcessLookupError):
            os.kill(self._processes[rank].pid, signal.SIGUSR1)
        time.sleep(0.5)
        stacks = self._log(rank).read_bytes()[written:].decode(errors="replace")
        return "\n".join(stacks.splitlines()[: 2 * SHOWN_LINES])

    def _how_it_ended(self, rank: int) -> str:
        status = self._processes[rank].exit_status(wait_s=5)
        if status is not None and status < 0:
            return f"the process died of signal {-status} ({signal.strsignal(-status)})"
        return f"the process ended with status {status}"

    def _log(self, rank: int) -> Path:
        return Path(self._folder.name, f"rank-{rank}.log")

    def _log_end(self, rank: int) -> str:
        return "\n".join(self._log(rank).read_text(errors="replace").splitlines()[-SHOWN_LINES:])


def serve(pipe: Connection) -> None:
    """Run in a rank: call the functions that `Ranks` names, and send back a result or a traceback."""
    while True:
        function, arguments = pipe.recv()
        try:
            result = resolve_name(function)(**arguments)
            if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
                # A kernel's error shows only at a later call, which would be the next check's.
                sys.modules["torch"].cuda.synchronize()
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            pipe.send(((f"{type(error).__name__}: {first_line}", traceback.format_exc(-SHOWN_FRAMES)), None))
        else:
            gc.collect()  # engines hold cycles, and the next check needs their memory
            pipe.send((None, result))


if __name__ == "__main__":
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1)
    serve(Connection(int(sys.argv[1])))
