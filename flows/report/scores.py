"""`standings` says which of several runs scores best on each held-out set, and whether that is more than noise."""

import math
from dataclasses import dataclass
from math import sqrt
from statistics import NormalDist, mean

import numpy as np

from flows.report.benchmarks import LOWER_IS_BETTER, benchmark_scores
from flows.report.history import History
from flows.store.row_scores import RowScores, added_up, read_row_scores
from flows.store.upgrade import row_scores_of_samples

LEVEL = 0.95
FEWEST_ROWS = 6  # with fewer, even a win on every row happens by chance more often than the level allows
RESAMPLES, DRAWS_AT_ONCE = 4000, 2**20
WORDS = {"reward_mean": "reward", "reverse_kl": "reverse KL"}
IN_TRAINING = {"loss": "policy_loss"}  # where a held-out metric has another name there
LAST_EPISODES = 5  # a training score is the mean over these


@dataclass(frozen=True)
class Difference:
    """A `Difference` is the first run's score minus the second's, with its confidence interval."""

    rows: int
    value: float
    low: float
    high: float

    @property
    def is_noise(self) -> bool:
        return self.low <= 0 <= self.high


def shared_rows(first: RowScores, second: RowScores) -> np.ndarray:
    """Return for each row that both runs were evaluated on the first run's sum and count, then the second's."""
    if not first.keys() & second.keys():  # the other columns may differ, or be unknown
        first, second = (added_up(((prompt, ""), own) for (prompt, _), own in run.items()) for run in (first, second))
    return np.array([(*first[key], *second[key]) for key in sorted(first.keys() & second.keys())]).reshape(-1, 4)


def paired_difference(rows: np.ndarray) -> Difference:
    """Bootstrap over prompts, each with all its responses in both runs. The same rows give the same interval."""
    size, random = len(rows), np.random.default_rng(0)
    blocks = np.array_split(np.arange(RESAMPLES), min(1 + size * RESAMPLES // DRAWS_AT_ONCE, RESAMPLES))
    resampled = np.concatenate([difference_of(rows[random.integers(size, size=(len(one), size))]) for one in blocks])
    low, high = np.quantile(resampled, [_tail(size), 1 - _tail(size)])
    return Difference(size, float(difference_of(rows)), float(low), float(high))


def difference_of(rows: np.ndarray) -> np.ndarray:
    """Return the difference of the means in `shared_rows`, or in each of a stack of them."""
    first_sum, first_count, second_sum, second_count = rows.sum(-2).T
    return np.asarray(first_sum / first_count - second_sum / second_count)


def _tail(size: int) -> float:
    """Return the interval's lower quantile. Plain percentiles are too narrow for few rows, so follow Student's t."""
    z, freedom = NormalDist().inv_cdf((1 + LEVEL) / 2), size - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)  # Fisher's expansion
    return NormalDist().cdf(-t * sqrt(size / freedom))


@dataclass(frozen=True)
class Metric:
    name: str  # without the prefix of a held-out set
    sign: int  # -1 where lower is better

    @property
    def words(self) -> str:
        return WORDS.get(self.name, self.name)


@dataclass(frozen=True)
class Score:
    run: str
    value: float
    episode: int
    baseline: float | None = None
    rows: RowScores | None = None


@dataclass(frozen=True)
class Standing:
    """A `Standing` ranks the runs on one held-out set, or in training."""

    title: str
    metric: str  # as in metrics.jsonl
    scores: list[Score]  # the best first
    conclusions: list[str]

    def rows(self) -> list[dict[str, str]]:
        return [
            {
                "run": score.run,
                "score": f"{score.value:.4g}",
                "at episode": str(score.episode),
                "before training": "" if score.baseline is None else f"{score.baseline:.4g}",
            }
            for score in self.scores
        ]


def common_metric(runs: list[History]) -> Metric | None:
    """Return the metric that a run's `workflow.best` names, if another run measures it on the same kind of data."""
    workflows = [run.settings.get("workflow", {}) for run in runs]
    if len({workflow.get("data") for workflow in workflows}) > 1:
        return None
    for run, workflow in zip(runs, workflows, strict=True):
        best = workflow.get("best", "")
        name = best.removeprefix("-")
        prefixes = [f"{phase}_" for phase in {"eval", *run.phases} if name.startswith(f"{phase}_")]
        metric = Metric(name.removeprefix(max(prefixes, key=len, default="")), -1 if best.startswith("-") else 1)
        if sum(_measures(other, metric) for other in runs) > 1:
            return metric
    for run in runs:  # an evaluation may have nothing but tasks of lm-eval
        for benchmark, scores in benchmark_scores(run.metrics[-1] if run.metrics else (), most=1).items():
            for name in (score.removeprefix(f"eval_{benchmark}_") for score in scores):
                metric = Metric(name, -1 if LOWER_IS_BETTER.search(name) else 1)
                if sum(_measures(other, metric) for other in runs) > 1:
                    return metric
    return None


def standings(runs: dict[str, History], metric: Metric) -> list[Standing]:
    """Return a `Standing` for each held-out set that two runs have, or else one for the training scores."""
    direction = "higher is better" if metric.sign > 0 else "lower is better"
    found = []
    for phase in dict.fromkeys(phase for run in runs.values() for phase in run.phases):
        scores = [score for name, run in runs.items() if (score := _held_out(name, run, phase, metric))]
        if len(scores) > 1:
            ranked = _ranked(scores, metric)
            conclusions = [_conclusion(ranked[0], other, metric) for other in ranked[1:]]
            where = "" if phase == "eval" else f" on {phase.removeprefix('eval_')}"
            title = f"Held-out {metric.words}{where} ({direction})"
            found.append(Standing(title, f"{phase}_{metric.name}", ranked, conclusions + _absent(runs, scores)))
    scores = [score for name, run in runs.items() if (score := _in_training(name, run, metric))]
    if found or len(scores) < 2:
        return found
    ranked = _ranked(scores, metric)
    conclusions = [_unpaired(ranked[0], other, "they have no held-out set in common") for other in ranked[1:]]
    title = f"Training {metric.words}, over the last {LAST_EPISODES} episodes ({direction})"
    return [Standing(title, IN_TRAINING.get(metric.name, metric.name), ranked, conclusions + _absent(runs, scores))]


def _measures(run: History, metric: Metric) -> bool:
    names = [IN_TRAINING.get(metric.name, metric.name), *(f"{phase}_{metric.name}" for phase in run.phases)]
    return any(map(run.curve, names))


def _held_out(name: str, run: History, phase: str, metric: Metric) -> Score | None:
    """Return the score of the run's last evaluation on `phase`."""
    if phase not in run.phases or not (curve := run.curve(f"{phase}_{metric.name}")):
        return None
    (episode, value), path = curve[-1], run.directory.path
    rows = read_row_scores(path, phase, episode, metric.name, run.task)
    if rows:
        total, count = map(sum, zip(*rows.values(), strict=True))
        if not math.isclose(total / count, value, rel_tol=1e-3, abs_tol=1e-5):  # a user's stage logs this name
            rows = {}
    else:
        rows = row_scores_of_samples(run.samples(phase, episode), metric.name)
    is_rescaled = any(first <= episode for first in run.metadata.rescaled)
    return Score(name, value, episode, None if is_rescaled else dict(curve).get(0), rows)


def _in_training(name: str, run: History, metric: Metric) -> Score | None:
    last = run.curve(IN_TRAINING.get(metric.name, metric.name))[-LAST_EPISODES:]
    return Score(name, mean(value for _, value in last), last[-1][0]) if last else None


def _ranked(scores: list[Score], metric: Metric) -> list[Score]:
    """Sort the scores, best first. Where the runs' rows differ, the shared rows decide the leader."""
    ranked = sorted(scores, key=lambda score: -metric.sign * score.value)
    leader = ranked[0]
    for other in ranked[1:]:
        rows = shared_rows(other.rows or {}, leader.rows or {})
        if len(rows) >= FEWEST_ROWS and metric.sign * difference_of(rows) > 0:
            leader = other
    return [leader, *(score for score in ranked if score is not leader)]


def _conclusion(leader: Score, other: Score, metric: Metric) -> str:
    if lacking := [score.run for score in (leader, other) if not score.rows]:
        return _unpaired(leader, other, f"{lacking[0]} has no {metric.words} for single rows")
    rows = shared_rows(leader.rows or {}, other.rows or {})
    if len(rows) < FEWEST_ROWS:
        shared = f"only {len(rows)} held-out row(s), and it takes {FEWEST_ROWS}" if len(rows) else "no held-out row"
        return _unpaired(leader, other, f"they share {shared}")
    difference = paired_difference(rows)
    if difference.low == difference.high == 0:
        return f"{leader.run} and {other.run} score the same on all {difference.rows:,} shared prompts."
    if difference.is_noise:
        claim = "ahead of" if difference.value else "level with"
        return f"{leader.run} is {claim} {other.run}, but the difference is within noise: {_in_figures(difference)}."
    better, worse = (leader, other) if metric.sign * difference.value > 0 else (other, leader)
    figures = difference if better is leader else paired_difference(rows[:, [2, 3, 0, 1]])
    return f"{better.run} is better than {worse.run}: {_in_figures(figures)}."


def _in_figures(difference: Difference) -> str:
    interval = f"{LEVEL:.0%} confidence interval {difference.low:+.3g} to {difference.high:+.3g}"
    return f"{difference.value:+.3g} ({interval}, paired over {difference.rows:,} prompts)"


def _unpaired(leader: Score, other: Score, reason: str) -> str:
    gap = leader.value - other.value
    claim = f"ahead of {other.run} by {abs(gap):.3g}" if gap else f"level with {other.run}"
    return f"{leader.run} is {claim}. No pairing is possible, since {reason}, so this may be noise."


def _absent(runs: dict[str, History], scores: list[Score]) -> list[str]:
    return [f"{name} has no such score." for name in runs if name not in {score.run for score in scores}]
