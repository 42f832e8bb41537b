"""These helpers keep pages quick: a file is read once while it stays the same, and a page reads only for so long."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
Stamp = tuple[int, int, int] | None
READING_S, MOST_DOUBLINGS = 0.5, 8


def stamp(file: Path) -> Stamp:
    """Return a value that changes when `file` grows, shrinks or is replaced, or None if there is no such file."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def while_unchanged(most: int) -> Callable[[Callable[..., Item]], Callable[..., Item]]:
    """Cache the `most` latest results of a function whose first argument is a file, until that file changes."""

    def decorate(read: Callable[..., Item]) -> Callable[..., Item]:
        @lru_cache(most)
        def cached(_: Stamp, file: Path, *args: Any) -> Item:
            return read(file, *args)

        return wraps(read)(lambda file, *args: cached(stamp(file), file, *args))

    return decorate


class Deadline:
    """A `Deadline` ends a page's reading. The page then shows what it has, asks again, and gets further."""

    def __init__(self, attempt: int) -> None:
        """Each `attempt` has twice the time of the one before, since even what is cached may take too long."""
        self._end = time.monotonic() + READING_S * 2 ** min(attempt, MOST_DOUBLINGS)
        self.was_missed = False

    def until(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            if time.monotonic() > self._end:
                self.was_missed = True
                return
            yield item
