"""`fit_factors` fits a profile's rates to the measured seconds of a plan's steps."""

from collections.abc import Mapping
from dataclasses import fields

import numpy as np

from conf.schema import Config
from flows.plan.estimates.lengths import Lengths
from flows.plan.estimates.rates import Rates, rates_for
from flows.plan.estimates.timing import causes_by_step, memory_of, totals
from flows.plan.types import Plan

NAMES = [item.name for item in fields(Rates) if item.type is float]
# One run has fewer steps than there are rates, so each is held to what is known of it. A group of rates moves
# together for little, and one moves alone for more.
GROUPS = [
    (0.02, [name for name in NAMES if name != "reward_s"]),
    (0.05, ["flops", "training_flops", "decoding_flops"]),
    (0.002, ["reward_s"]),  # a user's function may take any time
    *((0.1, [name]) for name in NAMES),
]
LEAST_WEIGHT = 0.02  # of a short step, where the whole episode has 1
ITERATIONS, NUDGE = 12, 1e-3


def fit_factors(plan: Plan, config: Config, lengths: Lengths, measured: Mapping[str, float]) -> dict[str, float]:
    """Return how much faster each rate was than its profile, by Gauss-Newton on logarithms. Long steps weigh more."""
    memory, profile = memory_of(plan, config), rates_for(config, plan.hardware, plan.placement.total_gpus)
    members = np.array([[name in group for name in NAMES] for _, group in GROUPS], float)
    stiffness = np.array([held for held, _ in GROUPS])
    actual = np.maximum(list(measured.values()), 1e-4)
    weights = np.sqrt(np.maximum(actual / actual.sum(), LEAST_WEIGHT))

    def factors(moves: np.ndarray) -> dict[str, float]:
        return dict(zip(NAMES, np.exp(moves @ members).tolist(), strict=True))

    def errors(moves: np.ndarray) -> np.ndarray:
        seconds = totals(causes_by_step(plan, memory, config, lengths, profile.faster_by(factors(moves))))
        return np.concatenate([weights * np.log([seconds[step] for step in measured] / actual), stiffness * moves])

    moves = np.zeros(len(GROUPS))
    for _ in range(ITERATIONS):
        now = errors(moves)
        slopes = np.stack([(errors(moves + NUDGE * unit) - now) / NUDGE for unit in np.eye(len(GROUPS))], axis=1)
        moves -= np.clip(np.linalg.lstsq(slopes, now)[0], -1, 1)
    return factors(moves)
