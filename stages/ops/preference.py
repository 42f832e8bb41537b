"""These ops learn from pairs, for DPO, online DPO and reward models. A pair is a group of two with one `chosen` row."""

from functools import partial

import numpy as np

from conf.errors import Refusal
from conf.schema import Config
from stages.batch import Batch
from stages.engines.base import Trainable
from stages.epochs import log_means, log_own_metrics, optimize, pair_rows, step_metrics, weigh_pairs
from stages.estimators import row_sums, scored_groups
from stages.ops.advantage import (
    LENGTH_SETTINGS,
    check_overlong,
    failed_rows,
    length_penalties,
    log_kl,
    log_ties,
    needs_groups,
    usable_rows,
)
from stages.ops.failures import with_failures_last
from stages.ops.infer import policy_temperature
from stages.ops.logprob_gap import check_logprob_gap
from stages.ops.update import TOKENS, needs_randomness
from stages.own_loss import LOSS_SETTINGS, own_loss
from stages.stage import Context, algorithm_keys, stage

DPO_SETTINGS = algorithm_keys("dpo_beta", "dpo_loss")


def _check_pick_pairs(config: Config) -> None:
    needs_groups(config)
    needs_randomness(config)
    check_overlong(config)
    size, group = config.runtime.train_global_batch_size, config.workflow.samples_per_prompt
    if size and size % group:
        raise Refusal(
            f"runtime.train_global_batch_size={size} would split a pair between two steps.\n"
            f"Make it a multiple of workflow.samples_per_prompt={group}."
        )


def _of_both(*names: str) -> list[str]:
    return [f"{side}_{name}" for side in ("chosen", "rejected") for name in names]


@stage(
    reads=["score", "loss_mask", "sampler_logprobs", "finish_reason"],
    optional=["ref_logprobs", "prompt_mask"],
    writes=["chosen", "usable"],
    check=_check_pick_pairs,
    logs=["kl", "usable_fraction", "overlong_penalty", "uniform_group_fraction"],
    settings=LENGTH_SETTINGS,
    compares="pairs",
)
def pick_pairs(batch: Batch, context: Context[None]) -> dict[str, np.ndarray]:
    """Pair each group's best response with its worst. A tie gives no pair."""
    log_kl(batch, context)
    scores = with_failures_last(batch["score"] - length_penalties(batch, context), failed_rows(batch), batch.groups())
    scores = np.where(usable_rows(batch, scores, context), scores, np.nan)
    log_ties(batch, scores, batch.groups(), context)
    chosen, usable = np.zeros(len(batch), dtype=bool), np.zeros(len(batch), dtype=bool)
    for rows in scored_groups(scores, batch.groups()):
        worst, *_, best = rows[np.lexsort((batch["sample_id"][rows], scores[rows]))]
        if scores[best] > scores[worst] and np.isfinite(batch["score"][best]):
            chosen[best] = usable[best] = usable[worst] = True
    context.log_rows("usable_fraction", batch, usable)
    return {"chosen": chosen, "usable": usable}


@stage(
    reads=[*TOKENS, "chosen", "ref_logprobs"],
    optional=["usable", "sampler_logprobs", "weight_version"],
    needs="logprobs",
    trains=True,
    settings=[*LOSS_SETTINGS, *DPO_SETTINGS, "algorithm.label_smoothing"],
    loss_inputs=lambda bound: _of_both("logprobs", "ref_logprobs", "lengths"),
    logs=[*step_metrics("policy"), "accuracy", "margin", "logprob_gap", "fresh_logprob_gap"],
)
def dpo_update(batch: Batch, context: Context[Trainable]) -> None:
    from stages.losses import dpo_loss

    algorithm, temperature = context.config.algorithm, policy_temperature(context.config)
    loss = partial(dpo_loss, algorithm, own=own_loss(algorithm))
    results = optimize(batch, context, "policy", loss, weigh_pairs, temperature=temperature, whole_groups=True)
    log_means(context, results, "accuracy", "margin", per="pairs")
    log_own_metrics(context, results, per="pairs")
    if "sampler_logprobs" in batch:
        check_logprob_gap(batch, context, results)


@stage(
    reads=["prompt", "response", "prompt_ids", "response_ids", "chosen"],
    needs="scores",
    trains=True,
    settings=[*LOSS_SETTINGS, *algorithm_keys("label_smoothing", "center_scores_coef")],
    loss_inputs=lambda bound: _of_both("scores"),
    logs=[*step_metrics("reward"), "accuracy", "margin"],
)
def reward_update(batch: Batch, context: Context[Trainable]) -> None:
    from stages.losses import ranking_loss

    loss = partial(ranking_loss, context.config.algorithm, own=own_loss(context.config.algorithm))
    results = optimize(batch, context, "reward", loss, weigh_pairs, whole_groups=True)
    log_means(context, results, "accuracy", "margin", per="pairs")
    log_own_metrics(context, results, per="pairs")


@stage(reads=["logprobs", "ref_logprobs", "loss_mask"], writes=["score"], logs=[], settings=DPO_SETTINGS)
def implicit_reward(batch: Batch, context: Context[None]) -> dict[str, np.ndarray]:
    """Compute the reward that DPO's policy implies: beta times its log-ratio to the reference (per token for IPO)."""
    algorithm, mask = context.config.algorithm, batch["loss_mask"]
    log_ratio = row_sums(mask.like(batch["logprobs"].values - batch["ref_logprobs"].values), mask)
    if algorithm.dpo_loss == "ipo":
        log_ratio /= np.maximum(row_sums(mask, mask), 1)
    return {"score": (algorithm.dpo_beta * log_ratio).astype(np.float32)}


@stage(reads=["score", "chosen"], logs=["accuracy", "margin"], settings=[])
def pair_accuracy(batch: Batch, context: Context[None]) -> None:
    """Log how often the chosen row has the higher score. A tie counts half, and a pair with no score is wrong."""
    chosen, rejected = pair_rows(batch)
    margins = batch["score"][chosen] - batch["score"][rejected]
    is_scored = np.isfinite(margins)
    context.log_rows("accuracy", batch.select(chosen), np.where(is_scored, (np.sign(margins) + 1) / 2, 0.0))
    context.log_rows("margin", batch.select(chosen), margins, where=is_scored)
