"""These functions compute advantages on NumPy arrays. A missing reward goes in as NaN, and gets advantage 0."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stages.batch import Ragged

LONGEST_SPAN = 1 << 13  # tokens
SMALLEST_POWER = 1e-200


def row_sums(tokens: Ragged, mask: Ragged) -> np.ndarray:
    return np.array([row[counted].sum(dtype=np.float64) for row, counted in zip(tokens, mask, strict=True)], np.float64)


def row_counts(mask: Ragged) -> np.ndarray:
    return np.array([np.count_nonzero(row) for row in mask], np.int64)


def token_rewards(scores: np.ndarray, penalties: Ragged, mask: Ragged) -> Ragged:
    """Return minus the penalty at every token in `mask`, plus the row's score at the last of them."""
    rewards = np.where(mask.values, -penalties.values, 0.0)
    for score, end, counted in zip(scores, mask.ends, mask, strict=True):
        if counted.any():
            rewards[end - 1 - counted[::-1].argmax()] += score
    return mask.like(rewards)


def generalized_advantages(rewards: Ragged, values: Ragged, mask: Ragged, gamma: float, lam: float) -> Ragged:
    """Return A_t = r_t + gamma V_{t+1} - V_t + gamma lambda A_{t+1}. Masked tokens are stepped over, and get 0."""
    advantages = np.zeros(len(mask.values))
    for end, reward, value, counted in zip(mask.ends, rewards, values, mask, strict=True):
        value = value[counted].astype(np.float64)
        deltas = reward[counted] + gamma * np.append(value[1:], 0.0) - value
        advantages[end - len(counted) : end][counted] = _discounted_sums(deltas, gamma * lam)
    return mask.like(advantages)


def _discounted_sums(terms: np.ndarray, factor: float) -> np.ndarray:
    """Replace `terms` by their discounted sums: a running sum scaled by powers, in spans too short to underflow."""
    if not factor:
        return terms
    powers, later = _powers(factor), 0.0
    for stop in range(len(terms), 0, -len(powers)):
        span = terms[max(stop - len(powers), 0) : stop]
        span[-1] += factor * later
        scales = powers[: len(span)]
        np.divide(np.cumsum((span * scales)[::-1])[::-1], scales, out=span)
        later = span[0]
    return terms


@lru_cache(maxsize=4)
def _powers(factor: float) -> np.ndarray:
    powers = np.cumprod(np.append(1.0, np.full(LONGEST_SPAN - 1, factor)))
    return powers[powers >= SMALLEST_POWER]


class Moments(NamedTuple):
    """`Moments` are the mean and variance of numbers that come a block at a time."""

    size: int = 0
    first: float = 0.0  # the mean is kept apart from it, so that equal numbers deviate by exactly 0
    mean: float = 0.0
    variance: float = 0.0  # of the population

    def with_more(self, numbers: np.ndarray) -> "Moments":
        if not len(numbers):
            return self
        first, size = self.first if self.size else float(numbers[0]), self.size + len(numbers)
        shifted = np.subtract(numbers, first, dtype=np.float64)
        mean, share = shifted.mean(), len(numbers) / size
        shifted -= mean
        within = (1 - share) * self.variance + share * np.square(shifted, out=shifted).mean()
        between = share * (1 - share) * (mean - self.mean) ** 2
        return Moments(size, first, self.mean + share * (mean - self.mean), within + between)


def whitened(tokens: Ragged, mask: Ragged, moments: Moments | None = None) -> Ragged:
    """Scale the tokens in `mask` to mean 0 and variance 1. For a part of an episode, pass the whole's `moments`."""
    moments = moments or Moments().with_more(tokens.values[mask.values])
    result = np.zeros(len(mask.values))
    counted = np.subtract(tokens.values[mask.values], moments.first, dtype=np.float64)
    result[mask.values] = (counted - moments.mean) / np.sqrt(moments.variance + 1e-8)
    return mask.like(result)


def centred(rewards: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    """Return each reward minus its group's mean."""
    result = np.zeros(len(rewards))
    for rows in scored_groups(rewards, groups):
        result[rows] = _deviations(rewards[rows])
    return result


def standardized(rewards: np.ndarray, groups: list[np.ndarray], scale_groups: list[np.ndarray]) -> np.ndarray:
    """Return GRPO's advantages: centred, and divided by the sample standard deviation of each of `scale_groups`."""
    result = centred(rewards, groups)
    for rows in scored_groups(rewards, scale_groups):
        result[rows] /= np.std(rewards[rows], ddof=1) + 1e-4
    return result


def minus_others_mean(rewards: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    """Return RLOO's r_i minus the mean of the others, which is n / (n - 1) times r_i minus the mean of all."""
    result = centred(rewards, groups)
    for rows in scored_groups(rewards, groups):
        result[rows] *= len(rows) / (len(rows) - 1)
    return result


def scored_groups(rewards: np.ndarray, groups: list[np.ndarray]) -> list[np.ndarray]:
    """Return the rows that have a reward, for each group with at least two of them to compare."""
    present = [rows[np.isfinite(rewards[rows])] for rows in groups]
    return [rows for rows in present if len(rows) > 1]


def _deviations(numbers: np.ndarray) -> np.ndarray:
    shifted = numbers.astype(np.float64) - numbers[0]  # equal numbers give exactly 0, which their mean may not
    return shifted - shifted.mean()
