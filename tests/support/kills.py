"""A copy of a run's folder at some moment is what SIGKILL at that moment leaves."""

import os
import shutil
import threading
from contextlib import contextmanager

import pytest

from flows.runtime.checkpointing import Checkpointer
from flows.store.durable import JsonLines

# A resume from each state takes minutes in all, so CI takes a sample of them.
EVERY = [pytest.param(7, marks=pytest.mark.slow), pytest.param(1, marks=pytest.mark.long)]


class Kills:
    def __init__(self, folder, parent):
        self._folder, self._parent, self._no_other_write = folder, parent, threading.RLock()
        self.moments = {}

    def freeze(self, *_):
        with self._no_other_write:
            files = frozenset((file, file.stat().st_size) for file in self._folder.rglob("*") if file.is_file())
            if files not in self.moments and (self._folder / "run.json").exists():
                self.moments[files] = shutil.copytree(self._folder, self._parent / f"killed-{len(self.moments)}")

    def around(self, function):
        def wrapper(*args):
            with self._no_other_write:
                self.freeze()
                result = function(*args)
                self.freeze()
            return result

        return wrapper

    def distinct(self):
        """Moments that differ only in the log of steps, or in a file that is not yet renamed, resume alike."""
        by_content = {
            frozenset(
                entry for entry in files if entry[0].name != "steps.jsonl" and entry[0].suffix != ".partial"
            ): copy
            for files, copy in self.moments.items()
        }
        return list(by_content.values())


@contextmanager
def states_left_by_a_kill(folder, parent, monkeypatch):
    """Before and after each write. Give `freeze` as `before_step`, for the moments between steps."""
    kills, save = Kills(folder, parent), Checkpointer.save_if_due
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", kills.around(os.replace))
        patch.setattr(JsonLines, "append", kills.around(JsonLines.append))
        patch.setattr(Checkpointer, "save_if_due", lambda self, *args: (save(self, *args), self.wait()))
        yield kills
