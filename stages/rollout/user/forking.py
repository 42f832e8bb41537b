"""This module finds out whether a process can be forked once it has imported the user's code, and what to do if not."""

import ctypes
import gc
import importlib
import os
import stat
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fcntl import F_GETFL, fcntl
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

OPENMP_LIBRARIES = ("libgomp", "libomp", "libiomp")
OMP_PAUSE_SOFT = 1
# Nothing waits for these: pyarrow's allocator has the first, and a progress bar the second.
IDLE_THREADS = ("jemalloc_bg_thd", "TMonitor")


@dataclass(frozen=True)
class Imports:
    """What importing the user's code took, so that each rollout can import it again with its libraries at hand."""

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
        """Within this block, imports ignore later edits of the user's files, so no group mixes old and new code."""
        get_code = SourceFileLoader.get_code

        def stored_code(loader: SourceFileLoader, name: str) -> Any:
            if loader.path in self.sources:
                return loader.source_to_code(self.sources[loader.path], loader.path)
            return get_code(loader, name)

        with patch.object(SourceFileLoader, "get_code", stored_code):
            yield


def open_descriptors() -> set[int]:
    listed = [int(name) for name in os.listdir("/proc/self/fd")]
    return {descriptor for descriptor in listed if os.path.exists(f"/proc/self/fd/{descriptor}")}


def end_thread_pools() -> None:
    """End the threads of OpenMP and OpenBLAS, which both start them again at their next use, also in a fork."""
    for mapped in psutil.Process().memory_maps():
        if os.path.basename(mapped.path).startswith(OPENMP_LIBRARIES):
            with suppress(OSError, AttributeError):  # before OpenMP 5 the threads stay, and are then found
                ctypes.CDLL(mapped.path).omp_pause_resource_all(OMP_PAUSE_SOFT)
    if not (child := os.fork()):  # OpenBLAS ends its threads before each fork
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
    """Forks may share a log that they only write to, a copy of their output, and devices such as /dev/null."""
    status = os.fstat(descriptor)
    if any(os.path.sameopenfile(descriptor, standard) for standard in (1, 2)):
        return False
    if stat.S_ISREG(status.st_mode):
        return fcntl(descriptor, F_GETFL) & os.O_ACCMODE != os.O_WRONLY
    return os.readlink(f"/proc/self/fd/{descriptor}") not in ("/dev/null", "/dev/urandom", "/dev/random")


def _is_installed(path: str) -> bool:
    in_a_site = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return in_a_site or Path(path).is_relative_to(sysconfig.get_path("stdlib"))
