"""This module runs work that its caller may have to abandon."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

Result = TypeVar("Result")


def in_thread(name: str, work: Callable[[], Result]) -> Future[Result]:
    """Run `work` in a daemon thread. Python would wait for an executor's threads at exit, even if they hang."""
    future: Future[Result] = Future()

    def call() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=call, name=name, daemon=True).start()
    return future
