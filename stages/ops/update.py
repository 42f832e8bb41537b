"""The updates of every policy-gradient workflow, and the check that sampler and trainer agree."""

from functools import partial

import numpy as np

from conf.errors import Refusal
from conf.schema import Config
from stages.batch import Batch
from stages.engines.base import StepResult, Trainable
from stages.engines.kinds import resolve_dtype
from stages.engines.sync_policy import SyncPolicy, version_before
from stages.epochs import log_means, mini_batches, optimize, weigh_tokens
from stages.ops.infer import policy_temperature
from stages.stage import Context, stage

TOKENS = ["prompt_ids", "response_ids", "loss_mask"]
GAP_TOLERANCE = {"fp32": 1e-3, "bf16": 0.05}


def needs_randomness(config: Config) -> None:
    if config.sampling.temperature == 0 or config.sampling.top_k == 1:
        raise Refusal(
            "Greedy sampling (sampling.temperature=0 or sampling.top_k=1) never explores, so it cannot be trained on.\n"
            "Raise the setting. For greedy evaluation, set sampling.eval_temperature=0."
        )


def _check_policy_update(config: Config) -> None:
    needs_randomness(config)
    if config.algorithm.kl_target is not None and not config.algorithm.kl_coef:
        raise Refusal("algorithm.kl_target scales algorithm.kl_coef, which is 0. Give it a first value, such as 0.05.")


@stage(
    reads=[*TOKENS, "sampler_logprobs", "advantages"],
    optional=["old_logprobs", "ref_logprobs", "usable", "kl_coef", "weight_version"],
    needs="logprobs",
    trains=True,
    check=_check_policy_update,
)
def ppo_policy_update(batch: Batch, context: Context[Trainable]) -> None:
    """The clipped policy gradient. `advantages` may be per token or per row."""
    from stages.losses import policy_loss

    config = context.config
    results = optimize(
        batch,
        context,
        "policy",
        partial(policy_loss, config.algorithm),
        partial(weigh_tokens, config),
        temperature=policy_temperature(config),
        entropy=config.algorithm.entropy_coef > 0,
    )
    log_means(context, results, "clip_fraction", "entropy", "approx_kl", "importance_weight", per="tokens")
    check_logprob_gap(batch, context, results)


@stage(reads=[*TOKENS, "values", "returns"], optional=["usable"], needs="values", trains=True)
def ppo_value_update(batch: Batch, context: Context[Trainable]) -> None:
    from stages.losses import value_loss

    config = context.config
    results = optimize(batch, context, "value", partial(value_loss, config.algorithm), partial(weigh_tokens, config))
    log_means(context, results, "value_clip_fraction", "value_mean", per="tokens")


def check_logprob_gap(batch: Batch, context: Context[Trainable], results: list[StepResult]) -> None:
    """Logs how far the sampler's log-probabilities are from the trainer's before its first step, and warns."""
    if results and "old_logprobs" not in batch:
        total, count = results[0].sums["logprob_gap"], results[0].sums["tokens"]
    else:
        if "old_logprobs" not in batch:  # no step was made, so the weights are still those that sampled
            batch = next(mini_batches(batch, context))
            batch = batch.with_columns(old_logprobs=context.model.logprobs(batch, policy_temperature(context.config)))
        gaps = np.abs(batch["old_logprobs"].values - batch["sampler_logprobs"].values)[batch["loss_mask"].values]
        total, count = float(gaps.sum(dtype=np.float64)), len(gaps)
    context.log("logprob_gap", total, count=count)

    config, trainer = context.config, context.model
    samplers = [config.models[name] for name, source in config.workflow.sync.items() if source == trainer.spec.name]
    lagging = "weight_version" in batch and (batch["weight_version"] < version_before(context.episode)).any()
    if lagging and any(SyncPolicy(sampler.sync_frequency).lags for sampler in samplers):
        return
    dtypes = {trainer.spec.dtype, *(resolve_dtype(sampler, trainer.rank_context.device) for sampler in samplers)}
    dtype = "bf16" if "bf16" in dtypes else "fp32"
    if total > GAP_TOLERANCE[dtype] * count:
        context.warn(
            f"logprob_gap is {total / count:.2g}, where {dtype} should stay under {GAP_TOLERANCE[dtype]}: the sampler "
            f"and '{trainer.spec.name}' are not the same model. Look for a missing sync or a stale cache."
        )
