"""Rota's messages in a flow run's log, without secrets."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from conf.schema import Config
from conf.secrets import scrub

log = logging.getLogger("rota")


class Scrubber(logging.Filter):
    def __init__(self, config: Config) -> None:
        self._config = config

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = scrub(record.getMessage(), self._config), ()
        return True


@contextmanager
def logged_to_the_run(config: Config) -> Iterator[None]:
    """Also leaves out Prefect's own line for each finished task, which would bury the rest."""
    from prefect import get_run_logger

    run_log, tasks = get_run_logger(), logging.getLogger("prefect.task_runs")

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            run_log.log(record.levelno, "%s", scrub(record.getMessage(), config))

    handler, levels, propagated = Forward(), (log.level, tasks.level), log.propagate
    log.addHandler(handler)
    log.propagate = False
    log.setLevel(logging.INFO)
    tasks.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = propagated
        log.setLevel(levels[0])
        tasks.setLevel(levels[1])
