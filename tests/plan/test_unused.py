import pytest

from conf.load import load_config, options
from flows.plan.hardware import plan_for
from flows.plan.unused import unused_models

FORMAT = "+models.fmt.function=format"


def said(*overrides, experiment="tiny"):
    config = load_config([f"+experiment={experiment}", *overrides])
    return unused_models(config, plan_for(config))


@pytest.mark.parametrize("experiment", options("experiment"))
def test_a_shipped_experiment_gets_no_word(experiment):
    assert said(experiment=experiment) == []


@pytest.mark.parametrize(
    "overrides",
    [
        ["workflow=dpo", "models.policy.path=random:gpt2"],
        ["workflow=grpo", "algorithm.kl_coef=0"],
        ["models.reward.function=length"],
        [FORMAT, "+algorithm.rewards={reward:1,fmt:0.2}"],
        ["models.policy.engine=sglang", "models.policy.sglang.memory_fraction=0.3", "models.value.zero_stage=3"],
    ],
)
def test_settings_that_work_get_no_word(overrides):
    assert said(*overrides) == []


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([FORMAT], ["'fmt' is not used", "+algorithm.rewards.fmt="]),
        ([FORMAT, "+algorithm.rewards.fmt=0.2"], ["'reward' is not used", "+algorithm.rewards.reward=1"]),
        (["workflow=grpo", "models.ppo_value.optimizer.lr=0.1"], ["'ppo_value' is not used", "optimizer.lr"]),
        (["algorithm.kl_coef=0", "models.reference.path=random:qwen2"], ["'reference' is not used"]),
        (["models.reward.sglang.memory_fraction=0.3"], ["models.reward.sglang.memory_fraction", "does not generate"]),
        (["models.reward.function=length", "models.reward.label=GOOD"], ["models.reward.label"]),
        (["models.reward.function=length", "models.reward.path=random:gpt2"], ["models.reward.path"]),
        (["models.reward.call.timeout_s=5"], ["models.reward.call.timeout_s"]),
        (["models.reference.lora.rank=4"], ["models.reference.lora.rank", "not trained"]),
        (["models.reference.zero_stage=2"], ["models.reference.zero_stage"]),
        (["models.ppo_policy.sync_frequency=2"], ["models.ppo_policy.sync_frequency"]),
        (["models.ppo_policy.lora.alpha=4"], ["lora.alpha", "lora.rank=0"]),
        (["models.ppo_policy.optimizer.decay_steps=4"], ["decay_steps", "constant"]),
        (["+workflow.stages.filter.op=tests.support.rounds:every_third_group_fails"], ["'keep'", "runtime.refill"]),
        (["sampling.tokens_per_round=12"], ["sampling.tokens_per_round", "no response is longer"]),
        (["runtime.max_rounds=3"], ["runtime.max_rounds", "one round"]),
        (["workflow=sft", "runtime.max_staleness=1"], ["runtime.max_staleness", "nothing that it samples"]),
        (["workflow=dpo", "runtime.refill=true", "sampling.tokens_per_round=4"], ["refill", "tokens_per_round"]),
        (["workflow=dpo", "+algorithm.rewards.reward=1"], ["algorithm.rewards", "sum_of"]),
        (["workflow=sft", "sampling.top_p=0.5", "algorithm.dpo_beta=1"], ["sampling.top_p", "algorithm.dpo_beta"]),
    ],
)
def test_what_can_have_no_effect_is_named_once(overrides, words):
    (sentence,) = said(*overrides)
    assert all(word in sentence for word in words), sentence
