"""A `ForkServer` forks a process for each stream that a `ForkingRunner` hands over.

A fork is cheap, but it loses threads and shares connections. So users' code is imported before the fork only if it
holds neither. Otherwise only its libraries are, and each fork imports the code itself.
"""

import ctypes
import gc
import importlib
import os
import pickle
import signal
import socket
import stat
import sys
import sysconfig
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fcntl import F_GETFL, fcntl
from importlib.machinery import SourceFileLoader
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn, Protocol
from unittest.mock import patch

import psutil

from stages.processes.managed import kill_tree
from stages.processes.session import Channel, Job

OPENMP_LIBRARIES = ("libgomp", "libomp", "libiomp")
OMP_PAUSE_SOFT = 1
# Nothing waits for these: pyarrow's allocator has the first, and a progress bar the second.
IDLE_THREADS = ("jemalloc_bg_thd", "TMonitor")


@dataclass(frozen=True)
class Imports:
    """`Imports` records what importing the user's code took, so that a fork can repeat it with its libraries loaded."""

    reason: str  # what a fork would break
    libraries: list[str]
    sources: dict[str, bytes]  # of the user's own modules, by path
    environ: dict[str, str]

    @classmethod
    def since(cls, earlier: set[str], own_packages: set[str], reason: str) -> "Imports":
        libraries, sources = [], {}
        for name, module in sys.modules.copy().items():
            path = getattr(module, "__dict__", {}).get("__file__")
            if name in earlier or not isinstance(path, str):
                continue
            if _is_installed(path) and name.partition(".")[0] not in own_packages:
                libraries.append(name)
            elif path.endswith(".py") and os.path.isfile(path):
                sources[path] = Path(path).read_bytes()
        return cls(reason, libraries, sources, dict(os.environ))

    def import_libraries(self) -> None:
        os.environ.update(self.environ)  # the user's code may set a library's variables before it imports that
        for name in self.libraries:
            with suppress(Exception):  # if it is needed, the user's own import reports the error
                importlib.import_module(name)

    @contextmanager
    def as_at_first(self) -> Iterator[None]:
        """Make imports ignore later edits of the user's files, so that no group mixes old and new code."""
        get_code = SourceFileLoader.get_code

        def stored_code(loader: SourceFileLoader, name: str) -> Any:
            if loader.path in self.sources:
                return loader.source_to_code(self.sources[loader.path], loader.path)
            return get_code(loader, name)

        with patch.object(SourceFileLoader, "get_code", stored_code):
            yield


class Forkable(Protocol):
    """A job's server needs these members to run under a `ForkServer`."""

    own_packages: set[str]  # the packages that count as the user's code, wherever they are installed

    def preload(self) -> bool:
        """Import the user's code, and return whether that worked."""

    def before_forking(self, imports: Imports | None) -> None:
        """Do the work that all forks share. `imports` is given if each fork has to import the code."""

    def serve(self, channel: Channel) -> None: ...


class ForkServer:
    def __init__(self, job: Job) -> None:
        self._server: Forkable = resolve_name(job.server)(*job.arguments)
        self._imports: Imports | None = None

    def serve(self, channel: Channel) -> NoReturn:
        """Try each way of serving in a process of its own, since an import cannot be undone."""
        self._control = socket.socket(fileno=os.dup(channel.fileno()))
        self._imports = _in_a_child(self._serve_with_the_code)
        _in_a_child(self._serve_with_its_libraries)
        self._fork_for_each_stream()

    def _serve_with_the_code(self) -> Imports:
        modules, descriptors = set(sys.modules), open_descriptors()
        reason = what_a_fork_breaks(descriptors) if self._server.preload() else ""
        if not reason:
            self._fork_for_each_stream()
        return Imports.since(modules, self._server.own_packages, reason)

    def _serve_with_its_libraries(self) -> None:
        assert self._imports
        self._imports.import_libraries()
        if threading.active_count() == 1:
            end_thread_pools()
            self._fork_for_each_stream()

    def _fork_for_each_stream(self) -> NoReturn:
        self._server.before_forking(self._imports)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the forks
        while streams := socket.recv_fds(self._control, 1, 1)[1]:
            if os.fork() == 0:
                self._control.close()
                self._serve_one(streams[0])
            os.close(streams[0])
        os._exit(0)

    def _serve_one(self, stream: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            channel = Channel(stream, stream)
            channel.send(os.getpid())
            self._server.serve(channel)
        finally:
            kill_tree(psutil.Process())
            os._exit(1)


def _in_a_child(serve: Callable[[], Any]) -> Any:
    """Return what `serve` returns in a child, if it declines to serve. Otherwise this process ends with that child."""
    with tempfile.TemporaryFile() as result:
        child = os.fork()
        if child == 0:
            try:
                os.setpgid(0, 0)
                pickle.dump(serve(), result)
                result.flush()
            except BaseException:
                traceback.print_exc()
            kill_tree(psutil.Process())  # with all that the import has started
            os._exit(1)
        os.waitpid(child, 0)
        if result.tell() == 0:
            sys.exit()
        result.seek(0)
        return pickle.load(result)


def open_descriptors() -> set[int]:
    listed = [int(name) for name in os.listdir("/proc/self/fd")]
    return {descriptor for descriptor in listed if os.path.exists(f"/proc/self/fd/{descriptor}")}


def end_thread_pools() -> None:
    """End the threads of OpenMP and OpenBLAS, which both start them again at their next use, also in a fork."""
    for mapped in psutil.Process().memory_maps():
        if os.path.basename(mapped.path).startswith(OPENMP_LIBRARIES):
            with suppress(OSError, AttributeError):  # before OpenMP 5 the threads stay, and are then found
                ctypes.CDLL(mapped.path).omp_pause_resource_all(OMP_PAUSE_SOFT)
    child = os.fork()  # OpenBLAS ends its threads before each fork
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)


def what_a_fork_breaks(earlier_descriptors: set[int]) -> str:
    """Return what this process holds that a fork would lose or share with its siblings, or "" if it holds nothing."""
    gc.collect()  # it closes what nothing refers to
    end_thread_pools()
    kinds = {thread.native_id: type(thread).__name__ for thread in threading.enumerate()}
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has just ended
            name = kinds.get(int(task.name)) or (task / "comm").read_text().strip()
            if int(task.name) != os.getpid() and name not in IDLE_THREADS:
                return "starts a thread"
    if psutil.Process().children():
        return "starts a process"
    if any(map(_has_state, open_descriptors() - earlier_descriptors)):
        return "leaves a connection, an event loop or a file open"
    return ""


def _has_state(descriptor: int) -> bool:
    """Return False for what forks may share: a log that they only write to, their output, and /dev/null or the like."""
    status = os.fstat(descriptor)
    if any(os.path.sameopenfile(descriptor, standard) for standard in (1, 2)):
        return False
    if stat.S_ISREG(status.st_mode):
        return fcntl(descriptor, F_GETFL) & os.O_ACCMODE != os.O_WRONLY
    return os.readlink(f"/proc/self/fd/{descriptor}") not in ("/dev/null", "/dev/urandom", "/dev/random")


def _is_installed(path: str) -> bool:
    in_a_site = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return in_a_site or Path(path).is_relative_to(sysconfig.get_path("stdlib"))
