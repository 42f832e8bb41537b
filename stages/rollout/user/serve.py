"""This program forks a child with the user's code for each connection that the driver sends.

A fork is cheap, but it loses threads and shares connections. So the code is imported once only if it holds neither.
Otherwise only its libraries are, and each child imports the code itself.
"""

import json
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

import psutil

from conf.errors import Refusal
from conf.redaction import Redactor
from conf.schema.rollout import RolloutConfig
from stages.processes.failures import shortened
from stages.rollout.user.forking import Imports, end_thread_pools, open_descriptors, what_a_fork_breaks
from stages.rollout.user.loading import Loaded, load, own_packages
from stages.rollout.user.program import Program, trouble_of
from stages.rollout.user.seeding import Generators, seeded
from stages.rollout.user.texts import bounded


class Server:
    def __init__(
        self, control: socket.socket, settings: RolloutConfig, seed: int, redactor: Redactor, for_the_policy: Redactor
    ) -> None:
        self._control, self._settings, self._seed = control, settings, seed
        self._redactor, self._for_the_policy = redactor, for_the_policy
        self._generators = Generators()
        self._loaded: Loaded | Refusal | None = None  # None if each child imports the code
        self._imports: Imports | None = None

    def run(self) -> NoReturn:
        """Each way of serving is tried in a process of its own, since an import cannot be undone."""
        self._redactor.scrub_output()
        self._imports = _in_a_child(self._serve_with_the_code)
        _in_a_child(self._serve_with_its_libraries)
        self._serve()

    def _serve_with_the_code(self) -> Imports:
        modules, descriptors = set(sys.modules), open_descriptors()
        self._loaded = self._load()
        reason = "" if isinstance(self._loaded, Refusal) else what_a_fork_breaks(descriptors)
        if not reason:
            self._serve()
        return Imports.since(modules, own_packages(self._settings), reason)

    def _serve_with_its_libraries(self) -> None:
        assert self._imports
        self._imports.import_libraries()
        if threading.active_count() == 1:
            end_thread_pools()
            self._serve()

    def _load(self) -> Loaded | Refusal:
        """What a module draws as it is imported is the same in every process of the run."""
        try:
            with seeded(self._seed), self._imports.as_at_first() if self._imports else nullcontext():
                return load(self._settings)
        except Refusal as refusal:
            return refusal
        except BaseException as error:
            return Refusal(f"The code of `rollout` failed as it was imported: {type(error).__name__}: {error}")

    def _serve(self) -> NoReturn:
        self._generators.find()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the children
        while descriptors := socket.recv_fds(self._control, 1, 2)[1]:
            if os.fork() == 0:
                self._control.close()
                self._serve_one(*descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
        os._exit(0)

    def _serve_one(self, descriptor: int, output: int | None = None) -> NoReturn:
        pid, connection = os.getpid(), socket.socket(fileno=descriptor)
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            connection.set_inheritable(False)
            if output is not None:
                os.dup2(output, 1)
                os.dup2(output, 2)
                os.close(output)
            program = Program(self._code, self._settings, self._generators, self._redactor, self._for_the_policy)
            for line in connection.makefile("rb"):
                reply = self._answer(program, *json.loads(line))
                if os.getpid() != pid:  # the user's code has forked, and its child has returned
                    os._exit(0)
                connection.sendall(json.dumps(reply).encode() + b"\n")
        finally:
            with suppress(ChildProcessError, psutil.Error):
                os.waitpid(-1, os.WNOHANG)  # it raises if there is no child, which saves the search
                for descendant in psutil.Process().children(recursive=True):  # it may have left the group
                    with suppress(psutil.Error):
                        descendant.kill()
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            os._exit(1)

    def _code(self) -> tuple[Loaded, str]:
        """Return the user's code in a child, and why the child has had to import it, if it has."""
        loaded = self._loaded or self._load()
        if isinstance(loaded, Refusal):
            raise loaded
        if self._imports:
            self._generators.find()
        return loaded, self._imports.reason if self._imports else ""

    def _answer(self, program: Program, method: str, arguments: list[Any]) -> dict[str, Any]:
        scrub = self._redactor.scrub  # before a cut can part a secret
        try:
            return {"value": getattr(program, method)(*arguments)}
        except Refusal as refusal:
            message = shortened(scrub(str(refusal)))
            return {"error": message, "summary": message, "trouble": None}
        except BaseException as error:  # a tool may call `exit`
            trace = shortened(scrub(traceback.format_exc()))
            print(trace, file=sys.stderr)
            summary = bounded(scrub(str(error)) or type(error).__name__, self._settings.max_result_chars)
            return {"error": trace, "summary": summary, "trouble": trouble_of(error)}


def _in_a_child(serve: Callable[[], Any]) -> Any:
    """Return what `serve` returns in a child, if it declines to serve. Otherwise this process ends with that child."""
    with tempfile.TemporaryFile() as result:
        if not (child := os.fork()):
            try:
                os.setpgid(0, 0)
                pickle.dump(serve(), result)
                result.flush()
            except BaseException:
                traceback.print_exc()
            os.killpg(0, signal.SIGKILL)  # with all that the import has started
        os.waitpid(child, 0)
        result.seek(0)
        return pickle.loads(result.read() or sys.exit())


if __name__ == "__main__":
    rollout, run_seed = json.loads(os.environ.pop("ROTA_ROLLOUT"))
    redactors = map(Redactor, json.loads(os.environ.pop("ROTA_REDACT")))
    Server(socket.socket(fileno=int(sys.argv[1])), RolloutConfig(**rollout), run_seed, *redactors).run()
