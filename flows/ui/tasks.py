"""This module shows a run's work in its flow run: each step as a Prefect task, and Rota's messages in the log."""

import contextvars
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from prefect import get_client, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.exceptions import Pause
from prefect.futures import PrefectFuture
from prefect.logging.handlers import APILogWorker
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed, State

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import scrub
from flows.process.errors import Halted, RunFailed, WorkerLost, gist, printable
from flows.process.threads import in_thread
from flows.runtime.scheduler import TaskHandle

SEND_S = 5
MOST_TASKS = 9_900  # Prefect draws no graph at all for a flow run of over 10,000
MOST_WITH_STEPS = 5_000
log = logging.getLogger("rota")


@task(task_run_name="{title}", cache_policy=NO_CACHE, persist_result=False)
def step(title: str, work: Callable[[], None]) -> State[Any] | None:
    """Run `work`, and return a failure as a state. Prefect would log a raised error's traceback twice per task."""
    try:
        work()
    except Halted as halted:
        return Cancelled(message=str(halted))
    except Pause:
        return Cancelled(message="the run is paused")
    except (RunFailed, WorkerLost, Refusal, OSError) as error:
        return Failed(message=printable(gist(error)))
    return None


class Tasks:
    """`Tasks.submit` runs work as a task while the graph has room, and otherwise in a plain thread.

    A long run's later episodes are each one task without their steps. The titles and the log say what is left out.
    """

    def __init__(self, earlier: int = 0) -> None:
        self._count, self._lock = earlier, threading.Lock()
        self._with_steps = True

    @classmethod
    def of_this_flow_run(cls) -> "Tasks":
        """Count the tasks of its earlier attempts too, since Retry and Pause keep the flow run."""
        if flow_run.run_count > 1:
            with suppress(Exception), get_client(sync_client=True) as client:
                mine = {"flow_runs": {"id": {"any_": [flow_run.id]}}}
                return cls(client.request("POST", "/task_runs/count", json=mine).json())
        return cls()

    def submit(self, title: str, work: Callable[[], None], after: list[TaskHandle]) -> TaskHandle:
        shown = self.take_title(title, is_a_step=TaskRunContext.get() is not None)
        if shown is None:
            return in_thread(title, partial(contextvars.copy_context().run, work))
        edges = [earlier for earlier in after if isinstance(earlier, PrefectFuture)]
        return step.submit(shown, work, wait_for=edges)  # type: ignore[call-overload]

    def take_title(self, title: str, is_a_step: bool) -> str | None:
        """Count one more task and return its title, or return None if the graph has no room for it."""
        with self._lock:
            if self._count >= MOST_TASKS or (is_a_step and not self._with_steps):
                return None
            if self._with_steps and not is_a_step and self._count >= MOST_WITH_STEPS:
                self._with_steps = False
                log.info("From %s on the graph has no steps, as Prefect draws at most 10,000 tasks.", title)
            self._count += 1
            if self._count == MOST_TASKS:
                log.info("The graph ends with %s, as Prefect draws at most 10,000 tasks. The run goes on.", title)
                return f"{title} (the last that the graph has room for)"
            return title if self._with_steps else f"{title} (no room for its steps)"


@contextmanager
def logged_to_the_run(config: Config) -> Iterator[None]:
    """Send Rota's messages to the flow run's log without secrets, and drop Prefect's line for each finished task."""
    run_log, tasks = get_run_logger(), logging.getLogger("prefect.task_runs")

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            run_log.log(record.levelno, "%s", printable(scrub(record.getMessage(), config)))

    handler, level, propagated = Forward(), log.level, log.propagate
    log.addHandler(handler)
    log.propagate = False
    log.setLevel(logging.INFO)
    tasks.addFilter(_is_news)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = propagated
        log.setLevel(level)
        tasks.removeFilter(_is_news)


def send_logs() -> None:
    """Send the log records now. Prefect would send them in batches, seconds later."""
    with suppress(Exception):
        APILogWorker.drain_all(timeout=SEND_S)


def _is_news(record: logging.LogRecord) -> bool:
    repeats = record.getMessage().startswith(("Finished in state", "Task run failed with state"))
    return record.levelno >= logging.WARNING and not repeats
