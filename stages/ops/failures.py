"""These functions rank a sample with no reward, so that the policy gains nothing by making its reward fail."""

import numpy as np

# The score of a row that a reward does not apply to. As with R's NA, it is a NaN with a bit of its own: every stage
# takes it for missing, and only this module tells it from a failure.
NOT_APPLICABLE_BITS = np.uint32(0x7FC00001)
NOT_APPLICABLE = NOT_APPLICABLE_BITS.view(np.float32)


def is_not_applicable(scores: np.ndarray) -> np.ndarray:
    if scores.dtype != np.float32:
        return np.zeros(scores.shape, bool)
    marked: np.ndarray = scores.view(np.uint32) == NOT_APPLICABLE_BITS
    return marked


def is_failure(scores: np.ndarray) -> np.ndarray:
    failed: np.ndarray = ~np.isfinite(scores) & ~is_not_applicable(scores)
    return failed


def with_evasions_failed(scores: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    """Return `scores` with a failure wherever a reward scored some responses of a group and did not apply to others.

    The responses of a group share their prompt and row, so only the policy can have caused that difference.
    """
    scores = scores.copy()
    for rows in groups:
        if np.isfinite(scores[rows]).any():
            scores[rows[is_not_applicable(scores[rows])]] = np.nan
    return scores


def lowest_or_zero(scores: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    """Return for each row the lowest score of its group, or 0 if none is negative.

    A part of a sum that passes over a response adds that, so that the policy cannot escape a penalty.
    """
    lowest = np.zeros(len(scores))
    for rows in groups:
        lowest[rows] = scores[rows].min(initial=0.0, where=np.isfinite(scores[rows]))
    return lowest


def with_failures_last(
    scores: np.ndarray, failed: np.ndarray, groups: list[np.ndarray], penalties: np.ndarray | None = None
) -> np.ndarray:
    """Return `scores` in which each `failed` row lies below every scored row of its group, also less the `penalties`.

    The gap is the range of the group's scores, so it suits any scale. A group with no score stays as it is.
    """
    ranked, is_scored = scores.copy(), np.isfinite(scores)
    if penalties is None:
        penalties = np.zeros(len(scores))
    range_of_all = np.ptp(scores[is_scored]) if is_scored.any() else 0.0
    for rows in groups:
        scored, failures = rows[is_scored[rows]], rows[failed[rows]]
        if not (len(scored) and len(failures)):
            continue
        lowest = scores[scored].min()
        gap = np.ptp(scores[scored]) or range_of_all or abs(lowest) or 1.0
        lowest_after_penalties = (scores[scored] - penalties[scored]).min()
        ranked[failures] = np.minimum(lowest, lowest_after_penalties + penalties[failures]) - gap
    return ranked


def failure_score(scores: np.ndarray) -> float:
    """Return what a failure counts as in the mean of `scores`: 0, or twice the lowest where that is negative.

    The result is NaN if no score shows the reward's scale.
    """
    present = scores[np.isfinite(scores)]
    if not len(present):
        return float("nan")
    return min(2 * float(present.min()), 0.0)
