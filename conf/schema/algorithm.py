"""Hyperparameters of sampling, advantages and losses."""

from dataclasses import dataclass

from conf.schema.setting import setting


@dataclass
class SamplingConfig:
    max_new_tokens: int = setting(256, "The longest response.", at_least=1)
    temperature: float = setting(1.0, "Scales logits in sampler, policy and reference alike.", at_least=0)
    top_p: float = setting(1.0, "Sample from the smallest set of this probability.", above=0, at_most=1)
    top_k: int = setting(0, "Sample from this many tokens. 0 is all.", at_least=0)
    ignore_eos: bool = setting(False, "Always generate `max_new_tokens`.")
    eval_temperature: float | None = setting(None, "For evaluation; 0 is greedy. Default: as in training.", at_least=0)


@dataclass
class AlgorithmConfig:
    kl_coef: float = setting(0.05, "The weight of the KL to the reference; its first value if adaptive.", at_least=0)
    rewards: dict[str, float] = setting({}, "From models to weights: the reward is their weighted sum.")
    recompute_logprobs: str = setting(
        "auto",
        "Recompute old log-probabilities on the trainer. `auto`: with SGLang, bf16 or a `sync_frequency`.",
        choices=("auto", "always", "never"),
    )
