"""This module shows that a run is at work: by a live bar on a terminal, and elsewhere by a line after a silence."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn

from flows.process.errors import printable

FIRST_SILENCE_S, LONGEST_SILENCE_S = 10.0, 120.0  # it doubles from one line to the next

# A notebook gets plain lines, since rich would make an HTML output of each.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)
log = logging.getLogger("rota")


class TerminalHandler(logging.Handler):
    """A `TerminalHandler` prints log records above the live bar."""

    def emit(self, record: logging.LogRecord) -> None:
        activity.spoke()
        prefix, style = ("Warning: ", "yellow") if record.levelno >= logging.WARNING else ("", None)
        console.print(printable(prefix + record.getMessage()), style=style)


class Activity:
    """An `Activity` is what the run is doing now. It is displayed only within `shown`."""

    _description: str
    _task: TaskID

    def __init__(self) -> None:
        columns = [TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[figures]}")]
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(),
            *columns,
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,  # it would make a line of each update of a download's own bar
        )
        self._reset()

    def update(self, description: str | None = None, **bar: Any) -> None:
        """Change the description. `bar` may hold the `total`, what is `completed`, and `figures` to show."""
        self._description = description or self._description
        self._bar.update(self._task, description=self._description, **bar)

    def spoke(self) -> None:
        self._spoke_at = time.monotonic()

    def be_patient(self) -> None:
        """Allow the longest silence, since the episodes' own lines now show that the run is alive."""
        self._silence_s = LONGEST_SILENCE_S

    @contextmanager
    def shown(self) -> Iterator[None]:
        self._reset()
        if console.is_terminal and not console.is_dumb_terminal and not in_a_notebook():
            with self._bar:
                yield
            return
        ended = threading.Event()
        thread = threading.Thread(target=self._break_silences, args=[ended], name="progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _reset(self) -> None:
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
        self._description, self._silence_s, self._began = "starting", FIRST_SILENCE_S, time.monotonic()
        self._task = self._bar.add_task(self._description, total=None, figures="")
        self.spoke()

    def _break_silences(self, ended: threading.Event) -> None:
        while not ended.wait(self._silence_s / 20):
            if time.monotonic() - self._spoke_at >= self._silence_s:
                elapsed = timedelta(seconds=round(time.monotonic() - self._began))
                console.print(printable(f"{elapsed}  {self._description} ..."))
                self._silence_s = min(2 * self._silence_s, LONGEST_SILENCE_S)
                self.spoke()


activity = Activity()


@contextmanager
def showing_progress(on_stderr: bool = False) -> Iterator[None]:
    """Show Rota's messages. The calling program's log files get them too, but its console would only repeat them."""
    consoles = (sys.stdout, sys.stderr)
    log_files = [one for one in logging.root.handlers if getattr(one, "stream", None) not in consoles]
    with ExitStack() as stack:
        stack.callback(setattr, console, "stderr", console.stderr)
        stack.callback(setattr, log, "propagate", log.propagate)
        stack.callback(log.setLevel, log.level)
        console.stderr, log.propagate = on_stderr, False
        log.setLevel(logging.INFO)
        for handler in (TerminalHandler(), *log_files):
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
        with activity.shown():
            yield


def in_a_notebook() -> bool:
    return "ipykernel" in sys.modules
