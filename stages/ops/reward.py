"""These ops get scores from a model, a function or a service, and compute pass@k."""

from math import comb
from typing import Any, Protocol, runtime_checkable

import numpy as np

from conf.schema import Config
from conf.tasks import reward_stages
from stages.batch import Batch
from stages.engines.base import Scorer
from stages.ops.failures import is_failure, is_not_applicable, with_evasions_failed
from stages.stage import Binding, Context, stage

Extras = dict[str, Any]  # what a reward says of a sample beside its score
OF_TURNS = ("rollout_messages", "rollout_environment", "rollout_error")
ROLLOUT_SCORE = "score_rollout"  # the column of an environment's or an agent's own reward
SCORE_METRICS = ("reward_mean", "reward_min", "reward_failures", "reward_not_applicable")


@runtime_checkable
class ScorerWithExtras(Protocol):
    def scores_and_extras(self, batch: Batch, context: Context[Any]) -> tuple[np.ndarray, list[Extras]]: ...


def _metrics_of_score(config: Config, bound: Binding) -> list[str]:
    """Return the metrics that `score` may log. A user's function or service may add extras of any name."""
    model = config.models[str(bound.model)]
    gives_extras = bool(model.url) or ":" in (model.function or "")
    return [*SCORE_METRICS, f"{bound.model}_*"] if gives_extras else list(SCORE_METRICS)


def _metrics_of_passes(config: Config, bound: Binding) -> list[str]:
    return [f"pass_at_{k}" for k in _tries(config.workflow.samples_per_prompt)]


@stage(
    reads=["prompt", "response"],
    optional=["row", "open_reasoning", "prompt_ids", "response_ids", *OF_TURNS],
    writes=["score"],
    needs="scores",
    logs=_metrics_of_score,
    settings=[],
    role="reward",
)
def score(batch: Batch, context: Context[Scorer]) -> dict[str, np.ndarray]:
    """Ask the stage's model for each sample's reward. A rollout that failed is not sent, and its score is NaN."""
    model, name = context.model, context.model.spec.name
    errors = batch["rollout_error"] if "rollout_error" in batch else [""] * len(batch)
    rows = np.flatnonzero([not error for error in errors])
    asked, scores = batch.select(rows), np.full(len(batch), np.nan, np.float32)
    if isinstance(model, ScorerWithExtras):
        scores[rows], extras = model.scores_and_extras(asked, context)
        by_row = dict(zip(rows.tolist(), extras, strict=True))
        _log_extras(name, batch, [by_row.get(row, {}) for row in range(len(batch))], context)
    else:
        scores[rows] = np.reshape(model.scores(asked), len(rows))
    scores[is_failure(scores)] = np.nan
    if failed := is_failure(scores[rows]).sum():
        context.warn(f"'{name}' gave no reward for {failed} of {len(scores)} samples: {model.last_error}")
    if not _is_only_summed(name, context):  # `weighted_sum` logs the parts and their sum
        scores = with_evasions_failed(scores, batch.groups())
        log_scores(batch, scores, context)
    return {"score": scores}


@stage(reads=["score"], logs=_metrics_of_passes, settings=["algorithm.pass_score"])
def pass_at_k(batch: Batch, context: Context[None]) -> None:
    """Log the unbiased chance that one of k responses passes, for k = 1, 2, 4, ... and the whole group.

    A response with no reward fails. Only a prompt to which no reward applies is left out.
    """
    require_some_score(batch, context)
    for rows, logger in context.by_task(batch):
        own = batch.select(rows)
        for group in own.groups():
            _log_passes(own["score"][group], logger)


def _log_passes(scores: np.ndarray, context: Context[None]) -> None:
    if is_not_applicable(scores).all():
        return
    passes = np.isfinite(scores) & (scores >= np.float32(context.config.algorithm.pass_score))
    failed = int((~passes).sum())
    for k in _tries(context.config.workflow.samples_per_prompt):
        if k <= len(scores):
            context.log(f"pass_at_{k}", 1 - comb(failed, k) / comb(len(scores), k))


def require_some_score(batch: Batch, context: Context[None]) -> None:
    if is_failure(batch["score"]).all() and shows_a_bug(batch, context.episode):
        raise RuntimeError(f"The reward is missing for all {len(batch)} samples. The warnings above give the cause.")


def shows_a_bug(batch: Batch, episode: int) -> bool:
    """Return whether the user's code is at fault if every sample of `batch` fails.

    A single prompt may defeat a reward, but only in a run whose earlier episodes have shown that the reward works.
    """
    return len(batch.groups()) > 1 or (episode <= 1 and len(batch) > 1)


def _is_only_summed(model: str, context: Context[Scorer]) -> bool:
    config, workflow = context.config, context.config.workflow
    stages = (workflow.eval if context.phase != "train" and workflow.eval else workflow.stages).values()
    by_task = list(reward_stages(config).values()) if config.tasks else []
    own = [entry for entry in stages if entry.model == model and not entry.sum_of and entry not in by_task]
    if by_task and not own:
        return True
    if own and config.rollouts_give_rewards:  # the plan adds the rollout's reward to `score`
        return all(entry.rename.get("score", "score") == "score" for entry in own)
    return not own and any(model in entry.sum_of for entry in stages if entry.sum_of)


def _tries(group_size: int) -> list[int]:
    return sorted({2**power for power in range(group_size.bit_length())} | {group_size})


def log_scores(batch: Batch, scores: np.ndarray, context: Context[object]) -> None:
    """Log the scores that exist. flows/runtime/metrics.py adds the failures, since a chunk does not show the scale."""
    present, unscored = np.isfinite(scores), is_not_applicable(scores)
    context.log_rows("reward_mean", batch, scores, where=present)
    for rows, logger in context.by_task(batch):
        logger.count("reward_failures", int((~present & ~unscored)[rows].sum()))
        if unscored[rows].any():
            logger.count("reward_not_applicable", int(unscored[rows].sum()))
    if unscored.any():
        context.warn(f"No reward applies to {unscored.sum()} of {len(scores)} samples, which are left out.")


def _log_extras(model: str, batch: Batch, extras: list[Extras], context: Context[object]) -> None:
    """Log the `extras` that are numbers, and keep all of them in the chunk's state for `samples/`."""
    if any(extras):
        context.state["extras"] = extras
    for rows, logger in context.by_task(batch):
        for key, value in (item for row in rows for item in extras[row].items()):
            if isinstance(value, int | float):
                name = f"{model}_{key}"
                logger.log(f"{model}_extra_{key}" if name in SCORE_METRICS else name, value)
