"""These signs show in the rewards. A change counts only if it is larger than the choice of prompts explains."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flows.health.history import History, Row
from flows.health.reading import Reading, lag_of_samples

# The least fall that matters, in standard deviations of the scores. With many prompts, even a trifle is beyond noise.
SMALLEST_FALL, SMALLEST_FALL_OF_A_PART = 0.5, 0.75


class Trend(NamedTuple):
    """A `Trend` is a mean reward over a moving window, with its standard error."""

    episodes: np.ndarray
    means: np.ndarray
    errors: np.ndarray
    deviation: float  # of single scores

    def fall(self, smallest: float = SMALLEST_FALL) -> np.ndarray:
        """Return each mean's distance below the best before it, where 1 is both 3 standard errors and `smallest`."""
        # The highest of many noisy means is lucky by about this much.
        luck = self.errors * np.sqrt(2 * np.log(np.arange(len(self.means)) + 2))
        peak = np.maximum.accumulate(self.means - luck)
        strain: np.ndarray = (peak - self.means) / self._threshold(3, smallest)
        return strain

    def has_risen(self, since: int = 0) -> bool:
        """Return whether the newest mean is beyond noise above that of the episode `since`."""
        earlier = min(int(np.searchsorted(self.episodes, since)), len(self.means) - 1)
        return bool(self.means[-1] - self.means[earlier] >= self._threshold(2, 0.1)[-1])

    def _threshold(self, sigmas: float, smallest: float) -> np.ndarray:
        threshold: np.ndarray = np.maximum(sigmas * np.sqrt(2) * self.errors, smallest * self.deviation + 1e-9)
        return threshold


def _trend(history: History, name: str, window: int = 1, sign: float = 1.0) -> Trend | None:
    """Return the trend of the metric `{name}_mean` times `sign`, or None if the run does not log its error."""

    def mean_of(row: Row) -> float | None:
        return row.get(f"{name}_mean") if row.get(f"{name}_stderr") is not None else None

    def error_of(row: Row) -> float | None:
        return row.get(f"{name}_stderr") if row.get(f"{name}_mean") is not None else None

    episodes, values = history.curve(mean_of, "reward")
    if len(episodes) < window:
        return None
    squares = history.curve(error_of, "reward").values ** 2
    means, own = (np.convolve(each, np.ones(window) / window, "valid") for each in (sign * values, squares))
    errors = np.sqrt(np.maximum(own, squares.mean()) / window)  # a few prompts may agree by chance
    deviations = history.curve(f"{name}_std", "reward").values
    return Trend(episodes[window - 1 :], means, errors, deviations.max(initial=0))


def _training_trend(history: History, name: str = "reward", sign: float = 1.0) -> Trend | None:
    return _trend(history, name, history.episodes_for_a_sign(1), sign)


def reward_falls(history: History) -> Iterator[Reading]:
    """Data in a fixed order may go from easy to hard, so there a fall is never a collapse."""
    trend = _training_trend(history)
    if not trend:
        return
    window = history.episodes_for_a_sign(1)
    start = trend.means[0] + trend.errors[0]
    yield Reading(
        "reward_falls",
        trend.episodes,
        trend.fall(),
        f"The training reward has fallen from {trend.means.max():.3g} to {trend.means[-1]:.3g}.",
        f"Try {history.lower_rate()}.",
        is_severe=(trend.means <= start) & history.config.data.shuffle,
        lag=lag_of_samples(history) + window // 2,
    )


def held_out_falls(history: History) -> Iterator[Reading]:
    training = _training_trend(history)
    for phase in history.held_out_phases():
        trend = _trend(history, f"{phase}_reward")
        if not trend:
            continue
        best = int(trend.means.argmax())
        which = "" if phase == "eval" else f" on {phase.removeprefix('eval_')}"
        evidence = f"The held-out reward{which} has fallen from {trend.means[best]:.3g} to {trend.means[-1]:.3g}"
        advice = f"Try {history.lower_rate()}."
        if training and training.has_risen(since=trend.episodes[best]):
            evidence += f", while the training reward has risen to {training.means[-1]:.3g}"
            advice = (
                "The policy may be hacking its reward, or overfitting: read the best training samples. Try a higher "
                "algorithm.kl_coef, or more data."
            )
        yield Reading(
            "held_out_falls",
            trend.episodes,
            trend.fall(),
            f"{evidence}.",
            advice,
            is_severe=trend.means <= trend.means[0],
            patience=1,
            lag=0,
            phase=phase,
        )


def reward_part_takes_over(history: History) -> Iterator[Reading]:
    """One part may rightly give all the gain. It has taken over only if another part pays for that."""
    weights = {name: weight for name, weight in history.config.algorithm.rewards.items() if weight}
    if history.config.rollout.gives_rewards:
        weights.setdefault("rollout", 1.0)
    found = {name: _training_trend(history, f"reward_{name}", np.sign(weight)) for name, weight in weights.items()}
    trends = {name: trend for name, trend in found.items() if trend}
    gains = {name: abs(weights[name]) * (trend.means[-1] - trend.means[0]) for name, trend in trends.items()}
    winner = max(gains, key=gains.__getitem__, default=None)
    if winner is None or not trends[winner].has_risen():
        return

    def course(name: str) -> str:
        first, last = np.sign(weights[name]) * trends[name].means[[0, -1]]
        return f"from {first:.3g} to {last:.3g}"

    for name, trend in trends.items():
        if name != winner and weights[name] > 0:  # a cost is meant to be paid for a larger gain
            yield Reading(
                "reward_part_takes_over",
                trend.episodes,
                trend.fall(SMALLEST_FALL_OF_A_PART),
                f"The reward '{winner}' has gone {course(winner)}, at the cost of '{name}', which has gone "
                f"{course(name)}.",
                f"Try algorithm.rewards.{name}={4 * weights[name]:g}, or a lower weight for '{winner}'.",
                lag=lag_of_samples(history),
            )


def tied_groups(history: History) -> Iterator[Reading]:
    episodes, tied = history.curve(_tied_share)
    if not len(episodes):
        return
    reward = history.rows[episodes[-1] - 1].get("reward_mean")
    which = f"{tied[-1]:.0%} of the groups" if history.config.workflow.samples_per_prompt > 1 else "All responses"
    yield Reading(
        "tied_groups",
        episodes,
        (tied - 0.5) / 0.45,
        f"{which} tie{'' if reward is None else f', at a mean reward of {reward:.3g}'}, and so teach nothing.",
        "The reward may misread the responses, they may all be cut at sampling.max_new_tokens, or the prompts may be "
        "too hard or too easy. Try other prompts, or a higher workflow.samples_per_prompt or sampling.temperature.",
        patience=history.episodes_for_a_sign(3),
        lag=0,
    )


def _tied_share(row: Row) -> float | None:
    """Return the share of the groups that tied, with those that dynamic sampling has dropped for it."""
    share, dropped = row.get("uniform_group_fraction"), row.get("groups_dropped_tied")
    if not dropped:
        return share
    trained = row["groups_trained"]
    return float((dropped + (share or 0) * trained) / (dropped + trained))
