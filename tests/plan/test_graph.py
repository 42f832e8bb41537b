import pytest

from conf.errors import Refusal
from conf.load import load_config
from flows.plan.hardware import plan_for


def plan(*overrides):
    return plan_for(load_config(["+experiment=tiny", *overrides]))


def test_edges_follow_from_columns_and_weights():
    after = {name: set(node.after) for name, node in plan().graphs["train"].items()}
    assert after["generation"] == set()
    assert after["reference"] == after["reward"] == after["value"] == {"generation"}
    assert after["advantage"] == {"generation", "reference", "reward", "value"}
    assert {"advantage", "value"} <= after["value_update"]
    assert "policy_update" not in after["value_update"]
    assert list(plan().graphs["eval"]) == ["generation", "reward"]


@pytest.mark.parametrize(
    ("overrides", "recomputed"),
    [
        ([], False),
        (["models.policy.engine=sglang"], True),
        (["models.ppo_policy.dtype=bf16"], True),
        (["models.policy.sync_frequency=2"], True),
        (["models.reward.dtype=bf16"], False),
        (["algorithm.recompute_logprobs=always"], True),
        (["models.policy.engine=sglang", "algorithm.recompute_logprobs=never"], False),
    ],
)
def test_old_logprobs_are_recomputed_only_where_the_sampler_differs(overrides, recomputed):
    graph = plan(*overrides).graphs["train"]
    assert ("old_logprobs" in graph) == ("old_logprobs" in graph["policy_update"].after) == recomputed


def test_a_model_that_no_stage_uses_takes_no_slot():
    assert set(plan("workflow=grpo", "algorithm.kl_coef=0").models) == {"policy", "reward", "ppo_policy"}


def test_a_weighted_sum_becomes_a_stage_for_each_part():
    compiled = plan("+models.short.function=length", "+algorithm.rewards={reward:1,short:0.5}")
    assert compiled.graphs["train"]["reward"].producers == ("reward_reward", "reward_short")
    assert compiled.models["short"].slots == ()
    assert compiled.placement.total_gpus == 1


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["workflow.stages.value.when=false"], ["'advantage'", "'values'", "no stage writes"]),
        (["+workflow.stages.again={op:score,model:reward}"], ["'score'", "'reward'", "'again'"]),
        (["workflow.stages.generation.reads=[advantages]"], ["cycle", "generation", "advantage"]),
        (["workflow.stages.reward.op=scor"], ["'reward'", "'score'"]),
        (["workflow.stages.reward.model=rewad"], ["'rewad'", "'reward'"]),
        (["workflow.stages.reward.model=null"], ["'reward'", "needs a model"]),
        (["workflow.stages.reward.model=reference"], ["cannot give both", "'reference'"]),
        (["+workflow.stages.reward.rename.scor=x"], ["'reward'", "'scor'"]),
        (["+workflow.stages.advantage.args.x=1"], ["'advantage'", "'x'"]),
        (["workflow.sync.policy=reference"], ["no stage updates 'reference'"]),
        (["workflow.sync.policy=ppo_value"], ["head"]),
        (["models.ppo_value.trainable=false"], ["trainable", "'value_update'"]),
        (["workflow.export=reward"], ["workflow.export"]),
        (["runtime.colocation=[[policy,refrence]]"], ["'refrence'", "'reference'"]),
        (["runtime.colocation=[[policy,reward],[policy]]"], ["twice"]),
        (["runtime.colocation=[policy,reward]"], ["[[policy,reward]]"]),
        (["runtime.train_global_batch_size=5"], ["must divide", "Try 4"]),
        (["workflow.samples_per_prompt=3"], ["multiple", "Try 18"]),
        (["models.policy.tensor_model_parallel_size=2"], ["num_gpu (1)", "multiple"]),
        (["sampling.temperature=0"], ["temperature"]),
    ],
)
def test_a_wrong_workflow_is_refused_by_name(overrides, words):
    with pytest.raises(Refusal) as refusal:
        plan(*overrides)
    assert all(word in str(refusal.value) for word in words), refusal.value
