"""These ops update the policy and the critic by policy gradient."""

from functools import partial

from conf.errors import Refusal
from conf.schema import Config
from stages.batch import Batch
from stages.engines.base import Trainable
from stages.epochs import (
    IS_FRESH,
    log_means,
    log_own_metrics,
    loss_columns,
    optimize,
    step_metrics,
    weigh_tokens,
)
from stages.ops.advantage import check_overlong, stale_rows
from stages.ops.infer import policy_temperature
from stages.ops.logprob_gap import check_logprob_gap
from stages.ops.registry import find_op
from stages.ops.spared_work import computed_rows, gains_by_own_old_logprobs, with_gradients_marked, with_old_logprobs
from stages.own_loss import LOSS_SETTINGS, own_loss
from stages.stage import Context, algorithm_keys, stage

TOKENS = ["prompt_ids", "response_ids", "loss_mask"]
LOSS_INPUTS = ["logprobs", "old_logprobs", "ratio", "entropy", "response_index"]  # beside the stage's columns
POLICY_SETTINGS = algorithm_keys(
    *("clip_ratio", "clip_ratio_high", "ratio", "entropy_coef", "kl_times_ratio", "cispo_cap", "loss_normalization"),
    *("importance_cap", "importance_level", "importance_mask", "critic_warmup_episodes"),
)


def needs_randomness(config: Config) -> None:
    if config.sampling.temperature == 0 or config.sampling.top_k == 1:
        raise Refusal(
            "Greedy sampling (sampling.temperature=0 or sampling.top_k=1) never explores, so it cannot be trained on.\n"
            "Raise the setting. For greedy evaluation, set sampling.eval_temperature=0."
        )


def _may_have_a_critic(config: Config) -> bool:
    ops = [find_op(entry.op) for entry in config.workflow.stages.values() if entry.when]
    return any(op.built_in is None or (op.trains and op.needs == "values") for op in ops)


def _check_policy_update(config: Config) -> None:
    needs_randomness(config)
    check_overlong(config)
    algorithm, band = config.algorithm, config.algorithm.importance_mask
    if band and not (len(band) == 2 and 0 <= band[0] < 1 < band[1]):
        raise Refusal(f"algorithm.importance_mask is {band}; it must be [low, high] around 1, such as [0.5,2].")
    if algorithm.critic_warmup_episodes and not _may_have_a_critic(config):
        raise Refusal(
            f"algorithm.critic_warmup_episodes is set, but the workflow '{config.workflow.name}' has no critic, so "
            "those episodes would train nothing. For the learning rate, set models.ppo_policy.optimizer.warmup_steps."
        )
    if algorithm.kl_target is not None and not algorithm.kl_coef:
        raise Refusal("algorithm.kl_target scales algorithm.kl_coef, which is 0. Give it a first value, such as 0.05.")


@stage(
    reads=[*TOKENS, "sampler_logprobs", "advantages"],
    optional=["old_logprobs", "ref_logprobs", "usable", "kl_coef", "weight_version"],
    needs="logprobs",
    trains=True,
    needs_old_logprobs=True,
    spares_old_logprobs=gains_by_own_old_logprobs,
    check=_check_policy_update,
    settings=[*LOSS_SETTINGS, *POLICY_SETTINGS],
    loss_inputs=lambda bound: [*loss_columns(bound.reads), *LOSS_INPUTS],
    logs=[
        *step_metrics("policy"),
        *("approx_kl", "importance_weight", "clip_fraction", "importance_masked_fraction"),
        *("logprob_gap", "fresh_logprob_gap", "computed_fraction"),
    ],
)
def ppo_policy_update(batch: Batch, context: Context[Trainable]) -> None:
    """Update the policy by `algorithm.loss`. `advantages` may be per token or per row."""
    from stages.losses import policy_loss

    config, algorithm = context.config, context.config.algorithm
    if warm_up := algorithm.critic_warmup_episodes:
        if context.episode <= warm_up:
            context.count("policy_steps", 0)
            if context.episode == context.model.planned_episodes:
                context.warn(
                    f"The run ends within algorithm.critic_warmup_episodes={warm_up}. To train the policy after it, "
                    "raise runtime.num_episode."
                )
            return
        context.model.planned_episodes -= warm_up  # its learning rate decays over the episodes that train it
    own = own_loss(algorithm)
    marked = with_gradients_marked(batch, context)
    if context.recomputes_logprobs:
        marked = with_old_logprobs(marked, context).with_columns(**{IS_FRESH: ~stale_rows(batch, context)})
    results = optimize(
        marked,
        context,
        "policy",
        partial(policy_loss, algorithm, own=own),
        partial(weigh_tokens, config),
        temperature=policy_temperature(config),
        entropy=algorithm.entropy_coef > 0 or bool(own and own.asks_for("entropy")),
    )
    context.log_rows("computed_fraction", marked, computed_rows(marked))
    log_means(context, results, "approx_kl", "importance_weight", per="tokens")
    if own:
        log_own_metrics(context, results, per="tokens")
    else:
        log_means(context, results, "clip_fraction", per="tokens")
    if algorithm.importance_mask:
        log_means(context, results, "importance_masked_fraction", per="tokens")
    check_logprob_gap(batch, context, results)


@stage(
    reads=[*TOKENS, "values", "returns"],
    optional=["usable"],
    needs="values",
    trains=True,
    logs=[*step_metrics("value"), "value_clip_fraction", "value_mean"],
    settings=algorithm_keys("loss_normalization", "value_clip", "value_head_std"),
)
def ppo_value_update(batch: Batch, context: Context[Trainable]) -> None:
    from stages.losses import value_loss

    config = context.config
    results = optimize(batch, context, "value", partial(value_loss, config.algorithm), partial(weigh_tokens, config))
    log_means(context, results, "value_clip_fraction", "value_mean", per="tokens")
