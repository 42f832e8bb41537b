"""The difference of two runs on the rows that both were evaluated on, with its confidence interval."""

from dataclasses import dataclass
from math import sqrt
from statistics import NormalDist

import numpy as np

from flows.store.row_scores import RowScores, added_up

LEVEL = 0.95
FEWEST_ROWS = 6  # with fewer, even a win on every row happens by chance more often than the level allows
RESAMPLES, DRAWS_AT_ONCE = 4000, 2**20


@dataclass(frozen=True)
class Difference:
    """The first run's score minus the second's."""

    rows: int
    value: float
    low: float
    high: float

    @property
    def is_noise(self) -> bool:
        return self.low <= 0 <= self.high


def shared_rows(first: RowScores, second: RowScores) -> np.ndarray:
    """For each shared row, the first run's sum and count, then the second's."""
    if not first.keys() & second.keys():  # the other columns may differ, or be unknown
        first, second = (added_up(((prompt, ""), own) for (prompt, _), own in run.items()) for run in (first, second))
    return np.array([(*first[key], *second[key]) for key in sorted(first.keys() & second.keys())]).reshape(-1, 4)


def paired_difference(rows: np.ndarray) -> Difference:
    """A bootstrap over prompts, each with all its responses in both runs. The same rows give the same interval."""
    size, random = len(rows), np.random.default_rng(0)
    blocks = np.array_split(np.arange(RESAMPLES), min(1 + size * RESAMPLES // DRAWS_AT_ONCE, RESAMPLES))
    resampled = np.concatenate([difference_of(rows[random.integers(size, size=(len(one), size))]) for one in blocks])
    low, high = np.quantile(resampled, [_tail(size), 1 - _tail(size)])
    return Difference(size, float(difference_of(rows)), float(low), float(high))


def difference_of(rows: np.ndarray) -> np.ndarray:
    """Of `shared_rows`, or of each of a stack of them."""
    first_sum, first_count, second_sum, second_count = rows.sum(-2).T
    return np.asarray(first_sum / first_count - second_sum / second_count)


def _tail(size: int) -> float:
    """Plain percentiles are too narrow for few rows, so they are moved out to where Student's t would put them."""
    z, freedom = NormalDist().inv_cdf((1 + LEVEL) / 2), size - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)  # Fisher's expansion
    return NormalDist().cdf(-t * sqrt(size / freedom))
