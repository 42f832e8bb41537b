"""A `RunFolder` finds the runs below a folder, and opens one by the name that an address gives."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath

from conf.errors import Refusal
from flows.report.history import History
from flows.store.directory import MARKER, SETTINGS, RunDirectory
from flows.view.reading import Stamp, stamp
from stages.images.store import ImageStore

DEEPEST = 4  # folders below the viewer's
RUNS_CACHED = 1024


class NotFound(Refusal):
    pass


@dataclass(frozen=True)
class Run:
    name: str  # its path below the folder, or `.` if it is the folder
    history: History

    @property
    def path(self) -> Path:
        return self.history.directory.path

    @property
    def title(self) -> str:
        return self.path.name if self.name == "." else self.name

    @property
    def last_episode(self) -> int:
        """Return the last finished episode. Later files are being written, or are of a course that was given up."""
        return len(self.history.metrics)

    @property
    def changed_at(self) -> float:
        """Return the Unix time at which the run last finished a step."""
        stamps = (stamp(self.history.directory.steps.path), stamp(self.path / MARKER))
        return max((found[2] for found in stamps if found), default=0) / 1e9


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path.expanduser()))

    def names(self) -> list[str]:
        """Return the runs' names, the one that began or ended last first."""
        runs = sorted(_runs_below(self.path, DEEPEST), key=_last_change, reverse=True)
        return [str(run.relative_to(self.path)) for run in runs]

    def stamps(self, name: str) -> tuple[Stamp, ...]:
        """Return a value that changes whenever the run has something new to show."""
        directory = self._directory(name)
        files = [directory.path / file for file in (MARKER, SETTINGS, "plan.json")]
        return tuple(map(stamp, [*files, directory.metrics.path, directory.health.path]))

    def open(self, name: str, task: str = "") -> Run:
        """Return the run, or with a `task` that part of it."""
        directory = self._directory(name)
        if not directory.exists:
            raise NotFound(f"There is no run '{name}' in '{self.path}'. If one starts there, this page shows it.")
        if not (directory.path / "plan.json").exists():
            raise Refusal(f"'{directory.path}' has no plan.json. The run is starting, or has lost that file.")
        with readable(directory.path):
            history = _history(directory.path, self.stamps(name))
            if task and task not in history.tasks:
                raise NotFound(f"The run '{name}' has no task '{task}'.")
            return Run(name, _of_task(history, task) if task else history)

    def images(self, name: str) -> ImageStore:
        return self._directory(name).images

    def _directory(self, name: str) -> RunDirectory:
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts or "\0" in name:
            raise NotFound(f"'{name}' is outside '{self.path}'. To see it: python -m flows.view ITS_FOLDER")
        return RunDirectory(self.path / relative)


@contextmanager
def readable(path: Path) -> Iterator[None]:
    """Turn the errors that come of files which are valid JSON, but not as a run writes them, into a `Refusal`."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Refusal(
            f"A file in '{path}' seems not to be as a run writes it ({type(error).__name__}: {error})."
        ) from error


@lru_cache(RUNS_CACHED)
def _history(path: Path, _: tuple[Stamp, ...]) -> History:
    return History(RunDirectory(path), verify=False)


@lru_cache(16)
def _of_task(history: History, task: str) -> History:
    return history.of_task(task)


def _runs_below(folder: Path, depth: int) -> Iterator[Path]:
    if os.path.isfile(folder / MARKER):
        yield folder
        return
    try:
        with os.scandir(folder) as entries:
            inner = [Path(entry) for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    except OSError:
        return
    for path in inner if depth else ():
        is_a_loop = path.is_symlink() and folder.resolve().is_relative_to(path.resolve())
        is_a_twin = path.is_symlink() and path.resolve().parent == folder.resolve()  # as a recipe's link to a step
        if not (is_a_loop or is_a_twin):
            yield from _runs_below(path, depth - 1)


def _last_change(run: Path) -> int:
    found = stamp(run / MARKER)
    return found[2] if found else 0
