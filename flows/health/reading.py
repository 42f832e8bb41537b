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
CALM, CALM_POINTS = 0.5, 3  # a notice ends once its strain has stayed under CALM for CALM_POINTS, or for one evaluation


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
    task: str | None = None  # if it is read from one task's metrics

    @property
    def severity(self) -> Severity | None:
        """Return how bad the sign is at the newest point, or None if it does not hold."""
        if len(self.strain) < self.patience or (self.strain[-self.patience :] < 1).any():
            return None
        points = max(self.patience, 2)  # a policy often recovers from one bad update by itself
        return "collapse" if self._is_collapsed[-points:].sum() == points else "notice"

    @property
    def _is_collapsed(self) -> np.ndarray:
        return (self.strain >= 1) & (False if self.is_severe is None else self.is_severe)

    @property
    def onset(self) -> int:
        """Return the first episode whose update is suspect. For a calm sign, that is the first it knows nothing of."""
        below = np.flatnonzero(self.strain < 1)
        if not len(below):
            return max(int(self.episodes[0]) - self.lag, 1)
        # The rise may have begun among the last points that were under the threshold.
        recent = slice(max(below[-1] + 1 - RECENT, 0), below[-1] + 1)
        strain = np.maximum(self.strain[recent], 0)
        last_calm = self.episodes[recent][strain < strain.min() + RISE][-1]
        return max(int(last_calm) + 1 - self.lag, 1)

    def has_ended_since(self, episode: int, severity: Severity) -> bool:
        """Return whether, after `episode`, a collapse has ceased to be one, or a notice has calmed down."""
        holds = self._is_collapsed if severity == "collapse" else self.strain >= CALM
        later, points = holds[self.episodes > episode], CALM_POINTS if self.patience > 1 else 1
        return len(later) >= points and not sliding_window_view(later, points).any(axis=1).all()


Sign = Callable[[History], Iterator[Reading]]


def lag_of_samples(history: History) -> int:
    """Return the episodes from an update to the first episode that trains on samples of its weights."""
    staleness = history.curve("staleness").values[-RECENT:]
    return 1 + int(np.ceil(staleness.max(initial=0)))
