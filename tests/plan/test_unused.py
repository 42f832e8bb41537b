"""What a user types has its effect, or is refused by name."""

import pytest

from conf.errors import Refusal
from conf.load import load_config, options, reload_config
from conf.secrets import public_settings
from flows.launch.checks import check_effects
from flows.plan.hardware import plan_for

FORMAT = "+models.fmt.function=format"
OWN_REWARD = "models.reward.function=tests.rollout.code.environments:count_results"


def said(*overrides, experiment="tiny", **options):
    config = load_config([f"+experiment={experiment}", *overrides], **options)
    return check_effects(config, plan_for(config))


@pytest.mark.parametrize("experiment", options("experiment"))
def test_a_shipped_experiment_gets_no_word(experiment):
    assert said(experiment=experiment) == []


@pytest.mark.parametrize(
    "overrides",
    [
        ["workflow=dpo", "models.policy.path=random:gpt2"],
        ["workflow=grpo", "algorithm.kl_coef=0"],
        ["models.reward.function=length"],
        ["models.reward.function=length", "models.reward.path=null"],
        [FORMAT, "+algorithm.rewards={reward:1,fmt:0.2}"],
        ["models.policy.engine=sglang", "models.policy.sglang.memory_fraction=0.3", "models.value.zero_stage=3"],
        ["workflow=sft", "runtime.max_staleness=0", "algorithm.drop_truncated=false", "models.policy.lora.rank=0"],
        ["runtime.eval_data_path=null", "data.eval_limit=2"],
        ["workflow=reward_model", "models.policy.path=random:gpt2", "models.reward.path=${models.policy.path}"],
        ["workflow.best=-eval_response_length"],
        ["workflow.best=-value_loss"],
        [
            FORMAT,
            "+algorithm.rewards.fmt=1",
            "+runtime.eval_sets.b=builtin:tiny_eval",
            "workflow.best=eval_b_reward_fmt_mean",
        ],
        [OWN_REWARD, "workflow.best=eval_reward_acc"],
    ],
)
def test_settings_that_work_get_no_word(overrides):
    assert said(*overrides) == []


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([FORMAT], ["models.fmt.function", "+algorithm.rewards.fmt="]),
        (["workflow=grpo", "models.ppo_value.optimizer.lr=0.1"], ["models.ppo_value.optimizer.lr", "no stage runs"]),
        (["algorithm.kl_coef=0", "models.reference.path=random:qwen2"], ["models.reference.path"]),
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
        (["workflow=distill", "algorithm.drop_truncated=true"], ["algorithm.drop_truncated"]),
        (["workflow=sft", "sampling.max_new_tokens=100"], ["sampling.max_new_tokens", "data.max_tokens"]),
        (["workflow=evaluate", "runtime.num_episode=2"], ["runtime.num_episode", "does not train"]),
        (["workflow=evaluate", "data.limit=2"], ["data.limit", "held-out"]),
        (["~workflow.stages.reference", "algorithm.kl_coef=0.1"], ["algorithm.kl_coef", "ref_logprobs"]),
        (["plan.keep=[runtime.offload]"], ["plan.keep", "plan.search"]),
        (["runtime.eval_data_path=null", "workflow.best=eval_loss"], ["workflow.best", "no runtime.eval_data_path"]),
        (["data.chosen_key=good"], ["data.chosen_key", "no pairs"]),
        (["algorithm.kl_horizon=5"], ["algorithm.kl_horizon", "kl_target"]),
        (["workflow=dpo", "algorithm.dpo_loss=ipo", "algorithm.label_smoothing=0.1"], ["algorithm.label_smoothing"]),
        (["algorithm.recompute_logprobs=never", "algorithm.importance_cap=3"], ["algorithm.importance_cap"]),
        (["workflow=grpo", "algorithm.whiten_advantages=false"], ["algorithm.whiten_advantages"]),
        # These two are the default and the experiment's value.
        (["workflow=grpo", "algorithm.gae_lambda=0.95"], ["algorithm.gae_lambda"]),
        (["models.reward.function=length", "models.reward.path=random:reward"], ["models.reward.path"]),
    ],
)
def test_a_typed_setting_with_no_effect_is_refused_by_name(overrides, words):
    with pytest.raises(Refusal) as refusal:
        said(*overrides)
    sentence, _ = str(refusal.value).split("\n")
    assert all(word in sentence for word in words), sentence


def test_limits_on_a_prompt_and_on_a_given_response_add_up():
    config = load_config(["+experiment=tiny", "workflow=dpo", "data.max_prompt_tokens=4", "sampling.max_new_tokens=60"])
    assert (config.data.max_tokens, check_effects(config, plan_for(config))) == (64, [])


def test_a_setting_that_a_program_assigns_counts_as_typed():
    config = load_config({"experiment": "tiny"})
    config.algorithm.dpo_beta = 0.3
    with pytest.raises(Refusal, match=r"algorithm\.dpo_beta"):
        check_effects(config, plan_for(config))


@pytest.mark.parametrize(
    "override", ["models.policy.sglang.memory_fraction=0.3", "cluster.gpu=h100", "algorithm.importance_level=product"]
)
def test_what_is_idle_only_on_this_machine_is_reported(override):
    (sentence,) = said(override)
    assert override.partition("=")[0] in sentence


def test_what_an_experiment_brings_is_reported(tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "# @package _global_\ndefaults: [tiny, _self_]\nalgorithm: {dpo_beta: 0.3}\n"
    (tmp_path / "experiment" / "mine.yaml").write_text(text)
    assert any("algorithm.dpo_beta" in sentence for sentence in said(experiment="mine", config_dir=str(tmp_path)))


def test_a_stored_run_is_refused_only_for_what_is_new():
    first = load_config(["+experiment=tiny", "algorithm.dpo_beta=0.3"])
    stored, plan = reload_config(public_settings(first)), plan_for(first)
    assert check_effects(stored, plan, stored) == check_effects(first, plan, stored) == []
    with pytest.raises(Refusal, match=r"algorithm\.dpo_beta"):
        check_effects(reload_config(public_settings(first), ["algorithm.dpo_beta=0.4"]), plan, stored)


@pytest.mark.parametrize(
    ("overrides", "nearest"),
    [
        (["workflow.best=eval_reward"], "eval_reward_m"),
        (["workflow.best=-polcy_loss"], "policy_loss"),
        (["workflow=sft", "workflow.best=eval_reward_mean"], "eval_"),
        ([OWN_REWARD, "workflow.best=eval_reward_maen"], "eval_reward_mean"),
        (
            ["+runtime.eval_sets.math=builtin:tiny_eval", "workflow.best=eval_maths_reward_mean"],
            "eval_math_reward_mean",
        ),
    ],
)
def test_a_best_metric_that_nothing_logs_is_refused_with_the_nearest(overrides, nearest):
    with pytest.raises(Refusal, match=rf"workflow\.best is .* no metric of this run\. .*{nearest}"):
        said(*overrides)


@pytest.mark.parametrize(
    ("overrides", "weights"),
    [
        (["+algorithm.rewards.fmt=0.5"], {"reward": 1, "fmt": 0.5}),
        (["+algorithm.rewards={reward:0,fmt:0.5}"], {"reward": 0, "fmt": 0.5}),
        (["+algorithm.rewards.fmt=0.5", "models.reward.path=null"], {"fmt": 0.5}),
    ],
)
def test_a_reward_that_is_added_is_added_to_the_first(overrides, weights):
    first = load_config(["+experiment=tiny"])
    for config in (
        load_config(["+experiment=tiny", FORMAT, *overrides]),
        reload_config(public_settings(first), [FORMAT, *overrides]),
    ):
        summed = plan_for(config).graphs["train"]["reward"].stage.args["weights"]
        assert summed == {f"score_{name}": weight for name, weight in weights.items()}


def test_a_stored_sum_stays_as_it_is():
    stored = public_settings(load_config(["+experiment=tiny", FORMAT, "+algorithm.rewards.fmt=0.5"]))
    stored["algorithm"]["rewards"] = stored["workflow"]["stages"]["reward"]["sum_of"] = {"fmt": 0.5}
    assert reload_config(stored).algorithm.rewards == {"fmt": 0.5}
