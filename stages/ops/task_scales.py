"""Each task's scores have a scale of their own. These functions keep them apart in the estimators of advantages."""

import numpy as np

from conf.steering import scores_rollouts, topic_of
from stages.batch import Batch
from stages.ops.failures import with_failures_last
from stages.stage import Context

SCORES_FOR_A_SCALE = 64  # a task with fewer in an episode is normalized by its most recent ones too


def comparable_rows(batch: Batch) -> list[np.ndarray]:
    """Return the rows whose scores are on one scale: those of each task, or else all."""
    return list(batch.task_rows().values()) or [np.arange(len(batch))]


def normalized_by_task(scores: np.ndarray, batch: Batch, context: Context[None]) -> np.ndarray:
    """Return `scores` with mean 0 and variance 1 in each task, whose most recent scores `context.state` keeps."""
    normalized, recent = scores.copy(), _on_this_scale("recent_scores", context)
    for task, rows in batch.task_rows().items():
        own = scores[rows][np.isfinite(scores[rows])].tolist()
        known = [*recent.get(task, ()), *own][-max(SCORES_FOR_A_SCALE, len(own)) :]
        recent[task] = known[-SCORES_FOR_A_SCALE:]
        if known:
            normalized[rows] = (scores[rows] - known[0] - np.mean(np.subtract(known, known[0]))) / (
                np.std(known) or 1.0
            )
    return normalized


def with_lone_failures_last(
    scores: np.ndarray, batch: Batch, failed: np.ndarray, penalties: np.ndarray, context: Context[None]
) -> np.ndarray:
    """Rank the failures of a task that has no score in this episode below its earlier scores, or else below all."""
    ranked, ranges = scores.copy(), _on_this_scale("score_ranges", context)
    for task, rows in batch.task_rows().items():
        own = scores[rows][np.isfinite(scores[rows]) & ~failed[rows]]
        if len(own):
            known = [*own.tolist(), *ranges.get(task, ())]
            ranges[task] = [min(known), max(known)]
            continue
        others = np.array(ranges.get(task, scores[np.isfinite(scores)]))
        together = np.append(scores[rows], others)
        is_failed, lowered = (np.pad(values[rows], (0, len(others))) for values in (failed, penalties))
        ranked[rows] = with_failures_last(together, is_failed, [np.arange(len(together))], lowered)[: len(rows)]
    return ranked


def _on_this_scale(name: str, context: Context[None]) -> dict[str, list[float]]:
    """Return the scores that `context.state` keeps by task under `name`. A change of the rewards empties them."""
    if any(topic_of(key) == "rewards" or scores_rollouts(key) for key in context.changed):
        context.state.pop(name, None)
    kept: dict[str, list[float]] = context.state.setdefault(name, {})
    return kept
