"""A `Reading` is one sign's view of a run. All signs share its rules for severity, onset and recovery."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flows.health.history import History

Severity = Literal["notice", "collapse"]
RECENT = 20  # the points among which the lowest strain is taken for the run's usual one
RISE = 1 / 3  # of the strain above the usual one, from which a sign is building up
CALM, CALM_POINTS = 0.5, 3  # a sign is over once its strain has stayed under the first for so many points


@dataclass(frozen=True)
class Reading:
    sign: str
    episodes: np.ndarray
    strain: np.ndarray  # at each of `episodes`: 0 as in a sound run, and 1 at the threshold of a notice
    evidence: str
    advice: str
    is_severe: np.ndarray | None = None  # at each of `episodes`, for a sign that can be a collapse
    patience: int = 2  # the points in a row that must pass a threshold
    lag: int = 1  # the episodes from an update to the first metrics that show it. An evaluation follows at once
    phase: str = "train"  # whose samples show it

    @property
    def severity(self) -> Severity | None:
        """Return how bad the sign is at the newest point, or None if it does not hold."""
        if len(self.strain) < self.patience or (self.strain[-self.patience :] < 1).any():
            return None
        return "collapse" if self.is_severe is not None and self.is_severe[-self.patience :].all() else "notice"

    @property
    def onset(self) -> int:
        """Return the first episode whose update is suspect. For a calm sign, that is the first it knows nothing of."""
        recent = np.maximum(self.strain[-RECENT:], 0)
        is_raised = recent >= recent.min() + RISE
        if self.severity and not is_raised[-self.patience :].all():  # it has crept up, or has held from the start
            is_raised[-self.patience :] = True
        calm = self.episodes[-RECENT:][~is_raised]
        return max(int(calm[-1] + 1 if len(calm) else self.episodes[-len(recent)]) - self.lag, 1)

    def has_calmed_since(self, episode: int) -> bool:
        later, points = self.strain[self.episodes > episode], min(self.patience + 1, CALM_POINTS)
        return len(later) >= points and bool((sliding_window_view(later, points).max(axis=1) < CALM).any())


Sign = Callable[[History], Iterator[Reading]]


def lag_of_samples(history: History) -> int:
    """Return the episodes from an update to the first episode that trains on samples of its weights."""
    staleness = history.curve("staleness").values[-RECENT:]
    return 1 + int(np.ceil(staleness.max(initial=0)))
