"""A `Curriculum` lets the prompts rest that teach nothing now, and brings each back after some passes."""

import base64
import zlib
from collections.abc import Callable

import numpy as np

from stages.seeds import derive_seed

GROWTH = 4  # of a prompt's interval, each time that its group ties again


class Curriculum:
    """A `Curriculum` keeps two bytes for each of `size` prompts. `stored` is what `stored()` gave."""

    def __init__(self, size: int, revisit: int, stored: str | None = None) -> None:
        content = zlib.decompress(base64.b64decode(stored)) if stored else bytes(2 * size)
        # The passes that each prompt still sits out, and those that its last rest was meant to span.
        self._state = np.frombuffer(content, np.uint8).reshape(2, size).copy()
        self._rests, self._intervals = self._state
        self._revisit = revisit
        np.minimum(self._rests, revisit - 1, out=self._rests)  # a fork may have lowered it

    def stored(self) -> str:
        return base64.b64encode(zlib.compress(self._state.tobytes(), 1)).decode()

    @property
    def resting(self) -> int:
        """Return how many prompts had all their responses pass, or none, when they were last drawn."""
        return int(np.count_nonzero(self._intervals))

    def take(self, position: int, count: int, order_of: Callable[[int], np.ndarray]) -> tuple[list[int], int]:
        """Return the next `count` rows that do not rest, and the position after them. `order_of` gives a pass's rows.

        A row is taken again only after every other one, since its first group has not been scored yet.
        """
        size = len(self._rests)
        rows: list[int] = []
        is_taken = np.zeros(size, bool)
        while len(rows) < count:
            if is_taken.all():
                is_taken[:] = False
            order = order_of(position // size)[position % size :]
            places = np.flatnonzero((self._rests[order] == 0) & ~is_taken[order])[: count - len(rows)]
            rows += order[places].tolist()
            is_taken[order[places]] = True
            passed = order[: places[-1] + 1] if len(rows) == count else order
            self._rests[passed] -= self._rests[passed] > 0
            position += len(passed)
        return rows, position

    def observe(self, row: int, scores: np.ndarray, pass_score: float, seed: int) -> None:
        """Note the scores of a prompt's group. A response with no score fails."""
        is_scored = np.isfinite(scores)
        passes = is_scored & (scores >= np.float32(pass_score))
        if passes.any() and not passes.all():
            self._rests[row] = self._intervals[row] = 0
            return
        is_tied = not is_scored.any() or (is_scored.all() and np.ptp(scores) == 0)
        # Scores that differ on one side of `pass_score` still give a gradient, so that prompt sits out only one pass.
        interval = min(GROWTH * max(int(self._intervals[row]), 1), self._revisit) if is_tied else 2
        # Without this spread, all the prompts that tied in one pass would come back in one pass.
        early = derive_seed(seed, row) % (interval // 4 + 1)
        self._rests[row], self._intervals[row] = interval - 1 - early, interval
