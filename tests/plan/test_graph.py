import re

import pytest

from conf.errors import Refusal
from conf.load import load_config
from flows.plan.hardware import plan_for
from stages import stage
from stages.ops.generate import generate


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


@stage(reads=[], optional=["old_logprobs"])
def reads_old_logprobs(batch, context):
    pass


ONE_STEP, TWO_STEPS = "runtime.train_global_batch_size=null", "runtime.num_training_epoch=2"


@pytest.mark.parametrize(
    ("overrides", "in_update"),
    [
        ([], True),
        ([TWO_STEPS], False),
        ([TWO_STEPS, "algorithm.kl_coef=0"], True),
        ([TWO_STEPS, "algorithm.kl_coef=0", "algorithm.entropy_coef=0.1"], False),
        (["algorithm.kl_in=reward"], False),
        (["algorithm.kl_target=1"], False),
        (["workflow.stages.old_logprobs.when=true"], False),
        ([f"+workflow.stages.own.op={__name__}:reads_old_logprobs"], False),
        (["workflow.stages.policy_update.op=tests.support.wrapped:ppo_policy_update"], False),
        (["workflow.stages.advantage.op=tests.support.wrapped:group_advantage"], False),
        (["+workflow.stages.imitate={op:sft_update,model:ppo_policy}"], False),
    ],
)
def test_an_update_finds_its_old_logprobs_where_that_saves_work_and_changes_nothing(overrides, in_update):
    graph = plan("workflow=grpo", "algorithm.recompute_logprobs=always", ONE_STEP, *overrides).graphs["train"]
    assert graph["policy_update"].stage.recomputes_logprobs == ("old_logprobs" not in graph) == in_update


@pytest.mark.parametrize(
    ("overrides", "is_equal"),
    [
        ([], True),
        (["models.reference.path=random:qwen2"], False),
        (["models.reference.dtype=bf16"], False),
        (["models.policy.engine=sglang", "algorithm.recompute_logprobs=never"], False),
        (["models.policy.dtype=bf16"], False),
    ],
)
def test_a_reference_takes_the_samplers_logprobs_only_if_it_is_the_same_model(overrides, is_equal):
    assert ("sampler_logprobs" in plan(*overrides).graphs["train"]["reference"].stage.reads.values()) == is_equal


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


@stage(reads=generate.reads, writes=generate.writes, needs="sampling")
def own_generation(batch, context):
    return generate(batch, context)


@pytest.mark.parametrize(("engine", "recomputed"), [("sglang", True), ("torch", False)])
def test_a_users_own_generation_gets_the_correction_too(engine, recomputed):
    own = f"workflow.stages.generation.op={__name__}:own_generation"
    assert ("old_logprobs" in plan(own, f"models.policy.engine={engine}").graphs["train"]) == recomputed


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("models.policy.num_gpu=100000000", "models.policy.num_gpu"),
        ("models.reward.num_cpu=100000000", "models.reward.num_cpu"),
        ("models.ppo_policy.lora.rank=100000000", "lora.rank"),
        ("cluster.num_nodes=100000000", "cluster.num_nodes"),
        ("runtime.sample_per_episode=100000000000", "runtime.sample_per_episode"),
        ("runtime.train_global_batch_size=1e11", "train_global_batch_size"),
        ("runtime.num_episode=100000000000", "runtime.num_episode"),
        ("runtime.step_timeout_s=1e18", "runtime.step_timeout_s"),
        (f"sampling.max_new_tokens={10**400}", "sampling.max_new_tokens"),
        ("algorithm.kl_coef=1e300", "algorithm.kl_coef"),
        ("+algorithm.rewards.reward=nan", "algorithm.rewards.reward"),
        ("+algorithm.rewards.reward=1e300", "algorithm.rewards.reward"),
        ("workflow.stages.reward.sum_of={reward:-inf}", "sum_of.reward"),
        ("+workflow.stages.value.sum_of={reward:much}", "weight of 'reward'"),
        ("data.mix=[1,inf]", "data.mix[1]"),
        ("models.ppo_policy.optimizer.betas=[0.9,nan]", "optimizer.betas[1]"),
        ("+models.reward.call.args.bounds=[{low:nan}]", "args.bounds[0].low"),
    ],
)
def test_an_absurd_number_is_refused_by_name(override, named):
    with pytest.raises(Refusal, match=re.escape(named)):
        plan(override)


def test_a_number_that_a_program_sets_is_checked_too_and_a_users_own_bound_may_be_infinite():
    config = load_config(["+experiment=tiny", "+models.reward.call.args.most=inf", f"runtime.seed={2**63}"])
    config.models["policy"].num_gpu = 10**8
    with pytest.raises(Refusal, match=r"models\.policy\.num_gpu"):
        plan_for(config)
