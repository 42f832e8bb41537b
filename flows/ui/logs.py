"""Rota's messages in a flow run's log, without secrets."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from conf.schema import Config
from conf.secrets import scrub
from flows.process.errors import printable

SEND_S = 5
log = logging.getLogger("rota")


@contextmanager
def logged_to_the_run(config: Config) -> Iterator[None]:
    """Send Rota's messages to the flow run's log without secrets, and drop Prefect's line for each finished task."""
    from prefect import get_run_logger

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
    from prefect.logging.handlers import APILogWorker

    with suppress(Exception):
        APILogWorker.drain_all(timeout=SEND_S)


def _is_news(record: logging.LogRecord) -> bool:
    repeats = record.getMessage().startswith(("Finished in state", "Task run failed with state"))
    return record.levelno >= logging.WARNING and not repeats
