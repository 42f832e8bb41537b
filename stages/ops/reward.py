"""Scores: from a model, a function or a service; their weighted sum; and pass@k."""

from math import comb

import numpy as np

from stages.batch import Batch
from stages.engines.base import Scorer
from stages.stage import Context, stage


@stage(reads=["prompt", "response"], optional=["row", "open_reasoning"], writes=["score"], needs="scores")
def score(batch: Batch, context: Context[Scorer]) -> dict[str, np.ndarray]:
    scores = np.asarray(context.model.scores(batch), dtype=np.float32)
    scores = np.where(np.isfinite(scores), scores, np.float32("nan"))
    name = context.model.spec.name
    if np.isnan(scores).any():
        cause = context.model.last_error
        context.warn(f"'{name}' gave no reward for {np.isnan(scores).sum()} of {len(scores)} samples: {cause}")
    if not _is_only_summed(name, context):  # `weighted_sum` logs the parts and their sum
        _log_scores(scores, context)
    return {"score": scores}


@stage(writes=["score"])
def weighted_sum(batch: Batch, context: Context[None], weights: dict[str, float]) -> dict[str, np.ndarray]:
    """The sum is missing wherever one of its parts is, unless that part has weight 0 and is only watched."""
    total = np.zeros(len(batch))
    for column, weight in weights.items():
        part = batch[column]
        context.log(f"reward_{column.removeprefix('score_')}_mean", part[np.isfinite(part)])
        if weight:
            total += weight * part.astype(np.float64)
    _log_scores(total, context)
    return {"score": total.astype(np.float32)}


@stage(reads=["score"])
def pass_at_k(batch: Batch, context: Context[None]) -> None:
    """The unbiased chance that one of k responses passes, for k = 1, 2, 4, ... and the whole group."""
    require_some_score(batch)
    size = context.config.workflow.samples_per_prompt
    for rows in batch.groups():
        scores = batch["score"][rows]
        scores = scores[np.isfinite(scores)]
        failed = int((scores < np.float32(context.config.algorithm.pass_score)).sum())
        for k in sorted({2**power for power in range(size.bit_length())} | {size}):
            if k <= len(scores):
                context.log(f"pass_at_{k}", 1 - comb(failed, k) / comb(len(scores), k))


def require_some_score(batch: Batch) -> None:
    """One prompt may defeat a reward; all the prompts of an episode may not."""
    if len(batch.groups()) > 1 and not np.isfinite(batch["score"]).any():
        raise RuntimeError(f"The reward is missing for all {len(batch)} samples. The warnings above give the cause.")


def _is_only_summed(model: str, context: Context[Scorer]) -> bool:
    workflow = context.config.workflow
    stages = (workflow.eval if context.phase == "eval" and workflow.eval else workflow.stages).values()
    alone = any(entry.model == model and not entry.sum_of for entry in stages)
    return not alone and any(model in entry.sum_of for entry in stages if entry.sum_of)


def _log_scores(scores: np.ndarray, context: Context[object]) -> None:
    present = np.isfinite(scores)
    context.log("reward_mean", scores[present])
    context.count("reward_failures", int((~present).sum()))
