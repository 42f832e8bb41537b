"""The `Scheduler` starts each step as soon as its edges allow. `submit` runs it, in a Prefect task or a thread."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event
from typing import Any, Protocol

from flows.plan.steps import Step
from flows.process.errors import Halted, WorkerLost

HALT_S = 3  # for the steps to notice that the run is ending


class TaskHandle(Protocol):
    """A `TaskHandle` is a future of Prefect or of the standard library."""

    def add_done_callback(self, fn: Callable[[Any], Any], /) -> None: ...

    def result(self) -> Any: ...


# Starts work under a title, and returns at once. The tasks that it follows have finished; a UI draws them as edges.
Submit = Callable[[str, Callable[[], None], list[TaskHandle]], TaskHandle]


class Scheduler:
    """A `Scheduler` serves one run of one schedule. After a step's error no other step starts."""

    def __init__(self, submit: Submit, halt: Event) -> None:
        self.failed = Event()
        self._submit, self._halt = submit, halt
        self._errors: list[BaseException] = []
        self._tasks: dict[str, TaskHandle] = {}
        self._finished: set[str] = set()
        self._skipped: set[str] = set()
        self._begun: set[str] = set()
        self._ended: SimpleQueue[str] = SimpleQueue()

    def in_task(self, title: str, work: Callable[[], None]) -> None:
        """Run `work` in a task of its own. A signal's exception is then raised here, and is no crash of a task."""
        ended = Event()
        task = self._submit(title, partial(self._attempt, title, work), [])
        task.add_done_callback(lambda _: ended.set())
        try:
            ended.wait()
        except BaseException:
            self._halt.set()
            ended.wait(HALT_S)
            raise
        self._raise_errors()
        task.result()

    def skip(self, steps: Iterable[Step]) -> None:
        """Mark `steps` as done elsewhere, so that no step waits for them."""
        self._skipped.update(step.id for step in steps)

    def start_beside(self, title: str, work: Callable[[], object]) -> None:
        """Start `work`. The next `run` waits for it too, and takes its error as a step's."""
        self._start(title, work, title, [])

    def run(self, steps: Iterable[Step], perform: Callable[[Step], None], title: Callable[[Step], str]) -> None:
        """Return when `steps` have finished. They may wait for the steps of an earlier call."""
        waiting = list(steps)
        try:
            while (waiting and not self._errors) or len(self._finished) < len(self._tasks):
                for step in list(waiting):
                    if self._can_start(step):
                        waiting.remove(step)
                        edges = [self._tasks[name] for name in step.after if name in self._finished]
                        self._start(step.id, partial(perform, step), title(step), edges)
                with suppress(Empty):
                    self._finish(self._ended.get(timeout=1))
        except BaseException:
            self._halt.set()
            raise
        self._raise_errors()

    def _can_start(self, step: Step) -> bool:
        after = set(step.after) - self._skipped
        is_ready = all(name in (self._tasks if name in step.streams else self._finished) for name in after)
        return is_ready and not self._errors

    def _start(self, name: str, work: Callable[[], object], title: str, edges: list[TaskHandle]) -> None:
        self._tasks[name] = self._submit(title, partial(self._attempt, name, work), edges)
        self._tasks[name].add_done_callback(lambda _: self._ended.put(name))

    def _finish(self, name: str) -> None:
        self._finished.add(name)
        if name not in self._begun:
            self._tasks[name].result()  # the task itself failed
        # After a lost worker the other steps go on, since their work will be kept. Any other error ends them.
        if not all(isinstance(error, WorkerLost | Halted) for error in self._errors):
            self._halt.set()

    def _attempt(self, name: str, work: Callable[[], object]) -> None:
        self._begun.add(name)
        try:
            work()
        except BaseException as error:
            self._errors.append(error)
            self.failed.set()
            raise

    def _raise_errors(self) -> None:
        """Raise the first fault, or else all the losses as one. A step that was only halted is not the cause."""
        losses = [error for error in self._errors if isinstance(error, WorkerLost)]
        faults = [error for error in self._errors if not isinstance(error, WorkerLost | Halted)]
        if faults:
            raise faults[0]
        if losses:
            raise WorkerLost.merged(losses)
        if self._errors:
            raise self._errors[0]
