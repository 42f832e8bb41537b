"""The arithmetic of advantages, on numpy arrays. A missing reward is NaN going in, and has advantage 0 coming out."""

import numpy as np

from stages.batch import Ragged


def row_sums(tokens: Ragged, mask: Ragged) -> np.ndarray:
    counted = mask.values
    return np.bincount(tokens.row_index[counted], tokens.values[counted], minlength=len(tokens)).astype(np.float64)


def token_rewards(scores: np.ndarray, penalties: Ragged, mask: Ragged) -> Ragged:
    """Minus the penalty on every token that counts, plus the score on the last of them."""
    rewards = np.where(mask.values, -penalties.values, 0.0)
    counts = row_sums(mask, mask).astype(np.int64)
    last = np.flatnonzero(mask.values)[np.cumsum(counts)[counts > 0] - 1]
    rewards[last] += scores[counts > 0]
    return mask.like(rewards)


def generalized_advantages(rewards: Ragged, values: Ragged, mask: Ragged, gamma: float, lam: float) -> Ragged:
    """A_t = r_t + gamma V_{t+1} - V_t + gamma lambda A_{t+1}. Masked tokens are stepped over, and get 0."""
    counted = np.flatnonzero(mask.values)
    counts = row_sums(mask, mask).astype(np.int64)
    ends = np.cumsum(counts)
    advantages = np.zeros(len(mask.values))
    next_value, next_advantage = np.zeros(len(mask)), np.zeros(len(mask))
    for from_end in range(counts.max(initial=0)):
        rows = np.flatnonzero(counts > from_end)
        here = counted[ends[rows] - 1 - from_end]
        delta = rewards.values[here] + gamma * next_value[rows] - values.values[here]
        advantages[here] = delta + gamma * lam * next_advantage[rows]
        next_value[rows], next_advantage[rows] = values.values[here], advantages[here]
    return mask.like(advantages)


def whitened(tokens: Ragged, mask: Ragged) -> Ragged:
    """Mean 0 and population variance 1 over all the tokens that count."""
    result = np.zeros(len(mask.values))
    if mask.values.any():
        deviations = _deviations(tokens.values[mask.values])
        result[mask.values] = deviations / np.sqrt(np.mean(deviations**2) + 1e-8)
    return mask.like(result)


def centred(rewards: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    """Each reward minus its group's mean."""
    result = np.zeros(len(rewards))
    for rows in scored_groups(rewards, groups):
        result[rows] = _deviations(rewards[rows])
    return result


def standardized(rewards: np.ndarray, groups: list[np.ndarray], scale_groups: list[np.ndarray]) -> np.ndarray:
    """GRPO: centred, and divided by the sample standard deviation of each of `scale_groups`."""
    result = centred(rewards, groups)
    for rows in scored_groups(rewards, scale_groups):
        result[rows] /= np.std(rewards[rows], ddof=1) + 1e-4
    return result


def minus_others_mean(rewards: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    """RLOO: r_i minus the mean of the others, which is n / (n - 1) times r_i minus the mean of all."""
    result = centred(rewards, groups)
    for rows in scored_groups(rewards, groups):
        result[rows] *= len(rows) / (len(rows) - 1)
    return result


def scored_groups(rewards: np.ndarray, groups: list[np.ndarray]) -> list[np.ndarray]:
    """The rows that have a reward, for each group with at least two of them to compare."""
    present = [rows[np.isfinite(rewards[rows])] for rows in groups]
    return [rows for rows in present if len(rows) > 1]


def _deviations(numbers: np.ndarray) -> np.ndarray:
    shifted = numbers.astype(np.float64) - numbers[0]  # equal numbers give exactly 0, which their mean may not
    return shifted - shifted.mean()
