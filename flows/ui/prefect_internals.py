"""Only this module uses Prefect's private API, to quiet its background services when its server may be gone."""

import logging
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager

DRAIN_S = 20


@contextmanager
def prefect_kept_off_the_terminal() -> Iterator[None]:
    """Silence Prefect's loggers. Their lines still reach the UI, and `Artifacts` warns once of an absent server."""
    prefect_log, services = logging.getLogger("prefect"), logging.getLogger("prefect._internal")
    before = prefect_log.propagate, services.handlers, logging.raiseExceptions
    prefect_log.addHandler(logging.NullHandler())
    prefect_log.propagate, services.handlers, logging.raiseExceptions = False, [logging.NullHandler()], False
    try:
        yield
    finally:
        prefect_log.propagate, services.handlers, logging.raiseExceptions = before


def drop_what_is_unsent() -> None:
    """Empty Prefect's queues. At exit it would spend 7 s on each event for a lost server, with no public way out."""
    from prefect._internal.concurrency.services import _active_services

    stopped = [service for service in list(_active_services) if service._stopped]
    for service in stopped:
        with service._queue.mutex:
            service._queue.queue.clear()
        service._queue.put(None)  # its signal to end
    wait([service._drain() for service in stopped], DRAIN_S)  # for the item that each is busy with
