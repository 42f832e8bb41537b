"""These signs show in the rewards. A change counts only if it is larger than the choice of prompts explains."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flows.health.history import Curve, History, Row
from flows.health.reading import Reading, lag_of_samples

# With many prompts even a trifle is beyond noise. So a fall must also be this share of the scores' standard deviation,
# or of half the way from the peak to the lowest score, which is less for a pass rate.
SMALLEST_FALL, SMALLEST_FALL_OF_A_PART = 0.5, 0.75
FLOOR = 0.05  # of the way from the lowest score to the peak


class Trend(NamedTuple):
    """A `Trend` is a mean reward over a moving window, with its standard error."""

    episodes: np.ndarray
    means: np.ndarray
    errors: np.ndarray
    deviation: float  # of single scores
    lowest: float  # of single scores, or 0 where the run does not log that
    is_from_the_start: bool  # whether its first mean is that of the model before training

    def fall(self, smallest: float = SMALLEST_FALL) -> np.ndarray:
        """Return each mean's distance below the best before it, where 1 is both beyond noise and large enough."""
        # The highest of many noisy means is lucky by about this much.
        luck = self.errors * np.sqrt(2 * np.log(np.arange(len(self.means)) + 2))
        peak = np.maximum.accumulate(self.means - luck)
        large_enough = smallest * np.minimum(self.deviation, np.abs(peak - self.lowest) / 2)
        strain: np.ndarray = (peak - self.means) / np.maximum(self._noise(3), large_enough + 1e-9)
        return strain

    def has_lost_all(self) -> np.ndarray:
        """Return where the mean is back at that of the untrained model. If that is unknown, half is taken for it."""
        first = self.means[0] + self.errors[0]
        has_lost: np.ndarray = self.means <= (first if self.is_from_the_start else (first + self.lowest) / 2)
        return has_lost

    def has_risen(self, since: int = 0) -> bool:
        """Return whether the newest mean is beyond noise above that of the episode `since`."""
        earlier = min(int(np.searchsorted(self.episodes, since)), len(self.means) - 1)
        return bool(self.means[-1] - self.means[earlier] > max(self._noise(2)[-1], self.deviation / 10))

    def _noise(self, sigmas: float) -> np.ndarray:
        noise: np.ndarray = sigmas * np.sqrt(2) * self.errors  # of the difference of two means
        return noise


def _trend(history: History, name: str, window: int = 1, sign: float = 1.0) -> Trend | None:
    """Return the trend of the metric `{name}_mean` times `sign`, or None if the run has too few of them."""

    def with_a_spread(metric: str) -> Curve:
        """Leave out the episodes of an earlier release, which has logged no spread."""

        def read(row: Row) -> float | None:
            has_both = row.get(f"{name}_mean") is not None and row.get(f"{name}_std") is not None
            return row.get(f"{name}_{metric}", math.nan) if has_both else None

        return history.curve(read, "reward")

    episodes, values = with_a_spread("mean")
    if len(episodes) < max(window, 2):
        return None
    squares = with_a_spread("stderr").values ** 2
    # An episode of one prompt has no error of its own, so the differences between episodes give it.
    squares[np.isnan(squares)] = np.mean(np.diff(values) ** 2) / 2
    # A few prompts may agree by chance, so an error is at least the run's usual one, less its outliers.
    usual = np.minimum(squares, np.quantile(squares, 0.9, method="lower")).mean()
    means, own = (np.convolve(each, np.ones(window) / window, "valid") for each in (sign * values, squares))
    deviations, lowest = with_a_spread("std").values, with_a_spread("min").values
    return Trend(
        episodes[window - 1 :],
        means,
        errors=np.sqrt(np.maximum(own, usual) / window),
        deviation=float(np.median(deviations[deviations > 0])) if deviations.any() else 0.0,
        lowest=float(np.nanmedian(lowest)) if np.isfinite(lowest).any() else 0.0,
        is_from_the_start=episodes[0] == (0 if name.startswith("eval") else 1),
    )


def _training_trend(history: History, name: str = "reward", sign: float = 1.0) -> Trend | None:
    return _trend(history, name, history.episodes_for_a_sign(1), sign)


def _training_fall(history: History, trend: Trend, smallest: float = SMALLEST_FALL) -> np.ndarray:
    """A curriculum lowers the reward as it leaves out what passes, so beside one only a fall to the floor counts."""
    if not history.config.has_curriculum:
        return trend.fall(smallest)
    peak = np.maximum.accumulate(trend.means)
    return np.where(trend.means - trend.lowest <= FLOOR * (peak - trend.lowest), trend.fall(smallest), 0.0)


def reward_falls(history: History) -> Iterator[Reading]:
    """Data in a fixed order may go from easy to hard, so there a fall is never a collapse."""
    trend = _training_trend(history)
    if not trend:
        return
    window = history.episodes_for_a_sign(1)
    yield Reading(
        "reward_falls",
        trend.episodes,
        _training_fall(history, trend),
        f"The training reward has fallen from {trend.means.max():.3g} to {trend.means[-1]:.3g}.",
        f"Try {history.lower_rate()}.",
        is_severe=trend.has_lost_all() & history.config.data.shuffle,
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
            is_severe=trend.has_lost_all(),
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
                _training_fall(history, trend, SMALLEST_FALL_OF_A_PART),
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
