"""This module shows a run's work in its flow run: each step as a Prefect task, and Rota's messages in the log."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.logging.handlers import APILogWorker
from prefect.states import Cancelled, Failed, State

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import scrub
from flows.process.errors import Halted, RunFailed, WorkerLost, gist, printable
from flows.runtime.scheduler import TaskHandle

SEND_S = 5
log = logging.getLogger("rota")


@task(task_run_name="{title}", cache_policy=NO_CACHE, persist_result=False)
def step(title: str, work: Callable[[], None]) -> State[Any] | None:
    """Run `work`, and return a failure as a state. Prefect would log a raised error's traceback twice per task."""
    try:
        work()
    except Halted as halted:
        return Cancelled(message=str(halted))
    except (RunFailed, WorkerLost, Refusal, OSError) as error:
        return Failed(message=printable(gist(error)))
    return None


def in_prefect_task(title: str, work: Callable[[], None], after: list[TaskHandle]) -> TaskHandle:
    return step.submit(title, work, wait_for=after)  # type: ignore[call-overload]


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
