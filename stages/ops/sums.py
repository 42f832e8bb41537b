"""The op `weighted_sum` adds up the parts of a reward. Each task may have parts and weights of its own."""

import numpy as np

from conf.schema import Config
from stages.batch import Batch
from stages.estimators import standardized
from stages.ops.failures import (
    NOT_APPLICABLE,
    failure_score,
    is_failure,
    is_not_applicable,
    lowest_or_zero,
    with_evasions_failed,
)
from stages.ops.reward import ROLLOUT_SCORE, SCORE_METRICS, log_scores
from stages.stage import Binding, Context, stage

Weights = dict[str, float]  # by column
NORMALIZED = "normalized_score"  # GDPO's sum, in which each part has been standardized within its group
FAILED_GROUPS = {"never": 2, "before": 16}  # in a row, that stop the run, by whether the task's reward has worked


def _columns_written(config: Config) -> list[str]:
    return ["score", NORMALIZED] if config.algorithm.advantage_scale == "parts" else ["score"]


def _metrics_of_sum(config: Config, bound: Binding) -> list[str]:
    return [*SCORE_METRICS, *map(_mean_of_part, bound.args["weights"])]


@stage(writes=_columns_written, optional=["rollout_error"], logs=_metrics_of_sum, settings=[], role="sum")
def weighted_sum(
    batch: Batch, context: Context[None], weights: Weights, by_task: dict[str, Weights] | None = None
) -> dict[str, np.ndarray]:
    """Add up the columns in `weights`, less those that do not apply. If a part with a weight failed, the sum fails.

    A task in `by_task` has its own weights for some of those columns.
    """
    scores, normalized = np.zeros(len(batch), np.float32), np.zeros(len(batch), np.float32)
    for task, rows in (batch.task_rows() or {"": np.arange(len(batch))}).items():
        own, loggers = batch.select(rows), [context, context.of_task(task)] if task else [context]
        scores[rows], normalized[rows] = _sum(own, (by_task or {}).get(task, weights), loggers)
        if task:
            _require_a_working_reward(task, own, scores[rows], context)
    log_scores(batch, scores, context)
    written = {"score": scores, NORMALIZED: normalized}
    return {column: written[column] for column in _columns_written(context.config)}


def _sum(batch: Batch, weights: Weights, loggers: list[Context[None]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of the parts, and the sum of the parts that are each standardized within their groups."""
    groups = batch.groups()
    if set(weights) == {ROLLOUT_SCORE}:  # nothing else scores a rollout, so none may go without while others have one
        groups = [np.arange(len(batch))]
    none_applies, terms = np.full(len(batch), any(weights.values()) or not weights), []
    for column, weight in weights.items():
        part = batch[column]
        for logger in loggers:
            _log_part(_mean_of_part(column), with_evasions_failed(part, groups), weight, logger)
        if weight:
            left_out = is_not_applicable(part)
            weighted = weight * part.astype(np.float64)
            terms.append((weight, np.where(left_out, lowest_or_zero(weighted, groups), weighted)))
            none_applies &= left_out
    total = sum((term for _, term in terms), np.zeros(len(batch)))
    scores = with_evasions_failed(np.where(none_applies, NOT_APPLICABLE, total.astype(np.float32)), groups)

    normalized, groups = np.where(np.isfinite(scores), 0.0, np.nan), batch.groups()
    for weight, term in terms if NORMALIZED in _columns_written(loggers[0].config) else ():
        normalized += weight * standardized(np.where(np.isfinite(scores), term / weight, np.nan), groups, groups)
    return scores, normalized


def _require_a_working_reward(task: str, batch: Batch, scores: np.ndarray, context: Context[None]) -> None:
    """Stop on a reward that fails on every row of one task, which the other tasks' scores would hide."""
    has_worked, failed = context.state.get(task, ("never", 0))
    if not is_failure(scores).all():
        context.state[task] = "before", 0
        return
    errors = batch["rollout_error"] if "rollout_error" in batch else [""] * len(batch)
    failed += sum(not all(errors[row] for row in rows) for rows in batch.groups())  # the rollouts have their own rule
    context.state[task] = has_worked, failed
    if failed >= FAILED_GROUPS[has_worked]:
        raise RuntimeError(
            f"The reward is missing for all samples of the task '{task}', on {failed} prompts in a row. "
            "The warnings above give the cause."
        )


def _mean_of_part(column: str) -> str:
    return f"reward_{column.removeprefix('score_')}_mean"


def _log_part(name: str, part: np.ndarray, weight: float, context: Context[None]) -> None:
    """Log the mean of one part of a sum. Under a negative weight the part is a cost, so its failures count high."""
    sign = -1.0 if weight < 0 else 1.0
    counted = np.where(is_failure(part), sign * failure_score(sign * part), part)
    context.log(name, counted[np.isfinite(counted)])
