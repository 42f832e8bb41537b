"""A `Curriculum` repeats the prompts that teach, lets the others rest, and brings each back after some passes."""

import base64
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from stages.seeds import derive_seed

MOST_REPEATS = 2  # of one prompt in a row, so that a few prompts never take the place of the data


class Curriculum:
    """A `Curriculum` keeps two bytes for each of `size` prompts. `state` is what `state()` gave."""

    def __init__(self, size: int, revisit: int, state: dict[str, Any] | None = None) -> None:
        content = zlib.decompress(base64.b64decode(state["prompts"])) if state else bytes(2 * size)
        # The passes that each prompt still sits out, and those that its last rest was meant to span.
        self._prompts = np.frombuffer(content, np.uint8).reshape(2, size).copy()
        self._rests, self._intervals = self._prompts
        self._revisit = revisit
        np.minimum(self._rests, revisit - 1, out=self._rests)  # a fork may have lowered it
        self._teaching: list[int] = list(state["teaching"]) if state else []  # the rows that the next draw may repeat
        self._repeats: dict[int, int] = dict(state["repeats"]) if state else {}  # by row, how often in a row
        self._in_vain: int = state["in_vain"] if state else 0  # the groups that have tied, less the repeats

    def state(self) -> dict[str, Any]:
        prompts = base64.b64encode(zlib.compress(self._prompts.tobytes(), 1)).decode()
        repeats = [list(item) for item in self._repeats.items()]
        return {"prompts": prompts, "teaching": list(self._teaching), "repeats": repeats, "in_vain": self._in_vain}

    @property
    def resting(self) -> int:
        """Return how many prompts had all their responses pass, or none, when they were last drawn."""
        return int(np.count_nonzero(self._intervals))

    def take(self, position: int, count: int, order_of: Callable[[int], np.ndarray]) -> tuple[list[int], int]:
        """Return `count` rows, and the position after them. `order_of` gives a pass's rows.

        One draw has a row twice only after every other one, since its first group has not been scored yet.
        """
        size, rows = len(self._rests), self._take_repeats(count)
        is_taken = np.zeros(size, bool)
        is_taken[rows] = True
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

    def _take_repeats(self, count: int) -> list[int]:
        """Return rows that have just taught, one for each group that has tied. Where none ties, none is repeated."""
        places = min(self._in_vain, count)
        rows = self._teaching[:places]
        for row in self._teaching[places:]:
            self._repeats.pop(row, None)
        self._repeats |= {row: self._repeats.get(row, 0) + 1 for row in rows}
        self._teaching, self._in_vain = [], places - len(rows)
        return rows

    def observe(self, row: int, scores: np.ndarray, pass_score: float, seed: int) -> None:
        """Note the scores of a prompt's group. A response with no score fails."""
        is_scored = np.isfinite(scores)
        passes = is_scored & (scores >= np.float32(pass_score))
        teaches = passes.any() and not passes.all()
        if row in self._teaching:  # it had two groups in progress, and the newer one counts
            self._teaching.remove(row)
        if teaches and self._repeats.get(row, 0) < MOST_REPEATS:
            self._teaching.append(row)
        else:
            self._repeats.pop(row, None)
        if teaches:
            self._rests[row] = self._intervals[row] = 0
            return
        is_tied = not is_scored.any() or (is_scored.all() and np.ptp(scores) == 0)
        self._in_vain += int(is_tied)
        interval = 2  # scores that differ on one side of `pass_score` still give a gradient
        if is_tied:  # the more responses have tied, the less likely that was chance
            interval = min(max(len(scores), 2) * max(int(self._intervals[row]), 1), self._revisit)
        # Without this spread, all the prompts that tied in one pass would come back in one pass.
        early = derive_seed(seed, row) % (interval // 4 + 1)
        self._rests[row], self._intervals[row] = interval - 1 - early, interval
