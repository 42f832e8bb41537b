"""What a user has set that can have no effect on this plan."""

from collections.abc import Iterator

from conf.given import own_settings
from conf.schema import AlgorithmConfig, Config
from flows.plan.rounds import KEEP
from flows.plan.types import Plan
from stages.engines.base import ModelSpec

POLICY_GRADIENTS = ("gae", "discounted_returns", "group_advantage", "leave_one_out")
# For each group of settings, the built-in ops that read them.
READERS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("score_clip", "kl_coef", "kl_in", "kl_target", "kl_horizon"): POLICY_GRADIENTS,
    ("drop_truncated", "truncation_penalty", "overlong_buffer", "overlong_penalty"): (*POLICY_GRADIENTS, "pick_pairs"),
    ("gamma", "whiten_advantages"): ("gae", "discounted_returns", "teacher_advantage"),
    ("gae_lambda",): ("gae",),
    ("advantage_scale",): ("group_advantage",),
    ("drop_uniform_groups",): ("group_advantage", "leave_one_out"),
    ("clip_ratio", "clip_ratio_high", "ratio", "entropy_coef"): ("ppo_policy_update",),
    ("kl_times_ratio", "importance_cap", "importance_level", "importance_mask"): ("ppo_policy_update",),
    ("cispo_cap", "critic_warmup_episodes"): ("ppo_policy_update",),
    ("loss", "loss_args"): ("ppo_policy_update", "sft_update", "dpo_update", "reward_update"),
    ("value_clip",): ("ppo_value_update",),
    ("dpo_beta", "dpo_loss"): ("dpo_update", "implicit_reward"),
    ("label_smoothing",): ("dpo_update", "reward_update"),
    ("center_scores_coef",): ("reward_update",),
    ("pass_score",): ("pass_at_k",),
    ("temperature", "top_p", "top_k", "ignore_eos", "eval_temperature", "stop"): ("generate", "converse"),
}
OF_NETWORKS = (
    *("path", "label", "engine", "dtype", "zero_stage", "tensor_model_parallel_size", "gradient_checkpointing"),
    *("generation_batch_size", "sync_frequency", "optimizer", "lora", "sglang"),
    *("sequence_parallel_size", "expert_model_parallel_size", "mlp_tile_tokens", "router_loss_coef"),
)


def unused_models(config: Config, plan: Plan) -> list[str]:
    """A sentence for each model that is set and not used, and for each group of settings that nothing reads."""
    own = own_settings(config)
    sentences = [*_models_left_out(config, plan, own), *_idle_filters(config, plan)]
    of_models = [
        (f"'{name}' {reason}", [f"models.{name}.{setting}" for setting in settings])
        for name, placed in plan.models.items()
        for reason, settings in _idle_for(placed.spec)
    ]
    for reason, prefixes in [*of_models, *_idle_workflow_settings(config, plan)]:
        if keys := [key for key in own if any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)]:
            sentences.append(f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect: {reason}.")
            own = [key for key in own if key not in keys]
    return sentences


def _models_left_out(config: Config, plan: Plan, own: list[str]) -> Iterator[str]:
    stages = [*config.workflow.stages.values(), *config.workflow.eval.values()]
    for name, model in config.models.items():
        if name in plan.models:
            continue
        keys = [key for key in own if key.startswith(f"models.{name}.")]
        displaced = any(stage.model == name and stage.sum_of and stage.when for stage in stages)
        if displaced and (model.path or model.is_callable):
            yield (
                f"The model '{name}' is not used: the reward is a weighted sum of other models. "
                f"To count it too, add +algorithm.rewards.{name}=1."
            )
        elif keys:
            hint = f" To count it in the reward, add +algorithm.rewards.{name}=WEIGHT." if model.is_callable else ""
            yield f"The model '{name}' is not used: no stage runs on it, so {', '.join(keys)} can have no effect.{hint}"


def _idle_filters(config: Config, plan: Plan) -> Iterator[str]:
    stages = [node.stage for node in plan.graphs["train"].values()]
    if not config.runtime.refill and not any(KEEP in stage.reads.values() for stage in stages):
        for stage in (stage for stage in stages if KEEP in stage.writes.values()):
            yield f"The column '{KEEP}' of stage '{stage.name}' drops nothing without runtime.refill=true."


def _idle_for(spec: ModelSpec) -> Iterator[tuple[str, tuple[str, ...]]]:
    settings = spec.settings
    if spec.is_callable:
        yield "is a function or service", (*OF_NETWORKS, "num_gpu") if settings.num_gpu else OF_NETWORKS
        if settings.function:
            yield "is a function", ("url", "call.retries", "call.headers_from_env")
        else:
            yield "is a service", ("call.style", "call.columns", "call.batch_size")
        return
    yield "is neither a function nor a service", ("call", "num_cpu")
    if not spec.generates:
        yield "does not generate", ("engine", "sglang")
    elif spec.in_server:
        yield "runs on SGLang, which takes a whole episode at once", ("generation_batch_size", "mlp_tile_tokens")
    else:
        yield "does not run on SGLang here", ("sglang",)
    if not spec.source:
        yield "takes no weights from a trainer", ("sync_frequency",)
    if spec.kind == "judge":
        yield "judges with a model of the run", ("judge.api_key_env",)
    if spec.gets_tokens or spec.kind == "judge":
        yield "is not a frozen classifier", ("label",)
    if not spec.trains:
        yield "is not trained in this workflow", ("optimizer", "lora", "gradient_checkpointing", "router_loss_coef")
        if settings.zero_stage and not spec.zero_stage:
            yield "is not trained, and only stage 3 shards a frozen model", ("zero_stage",)
    if not settings.lora.rank:
        yield "has lora.rank=0", ("lora",)
    if settings.optimizer.schedule == "constant":
        yield "has optimizer.schedule=constant", ("optimizer.decay_steps", "optimizer.min_lr")


def _idle_workflow_settings(config: Config, plan: Plan) -> Iterator[tuple[str, list[str]]]:
    stages = [*config.workflow.stages.values(), *config.workflow.eval.values()]
    ops = {node.stage.op for graph in plan.graphs.values() for node in graph.values()}
    if not any(stage.sum_of == config.algorithm.rewards and stage.when for stage in stages):
        yield "no stage of this workflow has it as its `sum_of`", ["algorithm.rewards"]
    if not config.rollout.is_multi_turn:
        yield "the rollouts have no tools, environment or agent", ["rollout"]
    if not config.rollout.environment:
        yield "rollout.environment is not set", ["rollout.environment_args", "rollout.environment_style"]
    if config.rollout.agent:
        yield "an agent runs its own tools", ["rollout.max_result_chars"]
    else:
        yield "only rollout.agent has an endpoint", ["rollout.host"]
    if plan.hardware.device != "cuda":
        yield "the slots are CPUs", ["cluster.gpu"]
    if not plan.rounds:
        keys = ["runtime.max_staleness", "runtime.refill", "sampling.tokens_per_round"]
        yield f"the workflow '{plan.workflow}' trains on nothing that it samples", keys
    if not (plan.rounds and (plan.rounds.drops or plan.rounds.tokens_per_round)):
        yield "without runtime.refill or sampling.tokens_per_round an episode has one round", ["runtime.max_rounds"]
    if (config.sampling.tokens_per_round or 0) >= config.sampling.max_new_tokens:
        yield "no response is longer (sampling.max_new_tokens)", ["sampling.tokens_per_round"]
    if not any(":" in op for op in ops):  # a user's own op may read any setting
        idle = [name for names, readers in READERS.items() if not ops.intersection(readers) for name in names]
        if plan.rounds and "tied" in plan.rounds.drops:
            idle = [name for name in idle if name != "drop_uniform_groups"]
        keys = [f"{section}.{name}" for section in ("algorithm", "sampling") for name in idle]
        yield f"no stage of the workflow '{plan.workflow}' reads that", keys
        if (
            config.workflow.data != "prompts"
            and "generate" not in ops
            and config.algorithm.loss_normalization != "constant"
        ):
            yield "the responses come from the data, and data.max_tokens limits them", ["sampling.max_new_tokens"]
        for reason, names in _displaced(config.algorithm, plan):
            yield reason, [f"algorithm.{name}" for name in names]


def _displaced(algorithm: AlgorithmConfig, plan: Plan) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The settings that another setting switches off."""
    if algorithm.loss != "cispo":
        yield "algorithm.loss is not cispo", ("cispo_cap",)
    if algorithm.loss != "default":
        yield "algorithm.loss replaces the loss that reads that", ("clip_ratio", "clip_ratio_high", "label_smoothing")
    if algorithm.importance_mask:
        yield "algorithm.importance_mask takes its place", ("importance_cap",)
    if not any("old_logprobs" in node.stage.writes.values() for node in plan.graphs["train"].values()):
        reason = "no stage recomputes log-probabilities (see algorithm.recompute_logprobs), so every weight is 1"
        yield reason, ("importance_level", "importance_mask")
    if not algorithm.overlong_buffer:
        yield "algorithm.overlong_buffer is 0", ("overlong_penalty",)
