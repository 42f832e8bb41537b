"""These metrics need a whole episode's responses or scores, whichever stages have made them."""

import math
from collections.abc import Iterable
from statistics import fmean

import numpy as np

from flows.health.samples import repeats_itself, similarity
from stages.batch import Batch
from stages.ops.failures import is_failure

MOST_READ = 128  # responses of an episode, evenly spread
OF_THE_TEXT = ("repetitive_fraction", "response_similarity")


def response_metrics(batch: Batch) -> dict[str, float]:
    """Return how many sampled responses loop, and how alike those to different prompts are."""
    if not {"response", "finish_reason"} <= batch.columns.keys():
        return {}
    rows = np.linspace(0, len(batch) - 1, min(len(batch), MOST_READ)).astype(int)
    rows = rows[np.argsort(batch["group_id"][rows], kind="stable")]
    texts, prompts = [_sampled_text(batch, row) for row in rows], [batch["prompt"][row] for row in rows]
    metrics = {"repetitive_fraction": fmean(map(repeats_itself, texts))}
    # Half the list away lies another group. Its prompt may still be the same, if the data has few rows.
    pairs = [(one, (one + len(rows) // 2) % len(rows)) for one in range(len(rows))]
    alike = [similarity(texts[one], texts[other]) for one, other in pairs if prompts[one] != prompts[other]]
    if alike:
        metrics["response_similarity"] = fmean(alike)
    return metrics


def _sampled_text(batch: Batch, row: int) -> str:
    """Return all that the policy wrote. A rollout's `response` is only its last turn, which may rightly be `Done.`"""
    if "transcript" in batch:
        return "".join(piece["text"] for piece in batch["transcript"][row] if piece["trained"])
    return str(batch["response"][row])


def spread_names(columns: Iterable[str]) -> set[str]:
    """Return the metrics that `spread_metrics` may give for a batch with these `columns`."""
    return {f"{reward}_{spread}" for reward in _rewards(columns).values() for spread in ("std", "stderr")}


def _rewards(columns: Iterable[str]) -> dict[str, str]:
    """Return each column of scores, with the name that its metrics begin with."""
    return {name: f"reward{name.removeprefix('score')}" for name in columns if name.partition("_")[0] == "score"}


def spread_metrics(batch: Batch, counted_as: float) -> dict[str, float]:
    """Return the standard deviation of the reward and of each of its parts, and the standard error of their means.

    The error is taken over prompts, since an episode's mean depends mostly on which prompts it has drawn.
    """
    if "finish_reason" not in batch:
        return {}
    metrics, groups = {}, batch.groups()
    for name, reward in _rewards(batch.columns).items():
        column = batch[name]
        if not (isinstance(column, np.ndarray) and column.ndim == 1):
            continue
        scores = column.astype(np.float64)
        if name == "score":
            scores = np.where(is_failure(column), counted_as, scores)
        is_scored = np.isfinite(scores)
        means = [scores[rows][is_scored[rows]].mean() for rows in groups if is_scored[rows].any()]
        if means:
            metrics[f"{reward}_std"] = float(scores[is_scored].std())
        if len(means) > 1:
            metrics[f"{reward}_stderr"] = float(np.std(means, ddof=1)) / math.sqrt(len(means))
    return metrics
