"""This module makes a process's large imports faster, by keeping the garbage collector out of them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, and then exempt all that exists from later collections.

    A library's import makes a million objects that live for ever, and the collector would walk them again and again.
    Cycles that are garbage by then are never freed, so this is only for the start of a process of Rota's own.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
