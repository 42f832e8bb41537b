"""Counts the moments at which the host waits for a pretend GPU."""

from contextlib import contextmanager
from typing import NamedTuple

from tests.pretend_gpu.faults import calling_line

_open_lists = []


class Wait(NamedTuple):
    is_upload: bool  # a blocking copy to the GPU. Any other wait is a host sync
    reason: str
    line: str


@contextmanager
def counting():
    """Yield a list that gets each `Wait` of this process, in any thread."""
    _open_lists.append([])
    try:
        yield _open_lists[-1]
    finally:
        _open_lists.pop()


def count(reason, is_upload):
    for waits in _open_lists:
        waits.append(Wait(is_upload, reason, calling_line()))
