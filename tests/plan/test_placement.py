import pytest

from conf.errors import Refusal
from conf.load import load_config
from flows.plan.compiler.compile import stage_graphs
from flows.plan.compiler.models import resolve_models
from flows.plan.compiler.placement import place
from flows.plan.estimates.nodes import assign_nodes
from flows.plan.hardware import plan_for
from flows.plan.types import Hardware, Pool

SIX = ("policy", "reference", "reward", "value", "ppo_policy", "ppo_value")


def plan(*overrides, **sizes):
    return plan_for(
        load_config(["+experiment=tiny", *overrides, *(f"models.{k}.num_gpu={n}" for k, n in sizes.items())])
    )


def test_a_colocated_critic_needs_no_slots_of_its_own():
    """Slots counted in two ways would leave a rank past its pool's end."""
    compiled = plan(**dict.fromkeys(SIX, 4))
    assert compiled.placement.total_gpus == 4
    assert {placed.slots for placed in compiled.models.values()} == {(0, 1, 2, 3)}
    assert len(compiled.placement.worker_groups) == 1


def test_smaller_members_lie_side_by_side_and_a_receiver_with_its_source():
    compiled = plan(**{**dict.fromkeys(SIX, 8), "ppo_value": 16})
    assert compiled.placement.total_gpus == 16
    assert {placed.slots[0] for placed in compiled.models.values() if len(placed.slots) == 8} == {0, 8}
    assert compiled.models["policy"].slots == compiled.models["ppo_policy"].slots


def test_sizes_that_do_not_divide_the_pool():
    compiled = plan("workflow=grpo", ppo_policy=8, policy=3, reference=3, reward=3)
    assert compiled.placement.total_gpus == 8
    assert all(max(placed.slots) < 8 for placed in compiled.models.values())


def test_a_model_in_no_group_is_a_pool_of_its_own():
    compiled = plan("runtime.colocation=['policy,ppo_policy',[value,ppo_value]]", ppo_policy=4, reward=2)
    assert compiled.placement.total_gpus == 4 + 1 + 2 + 1


@pytest.mark.parametrize(
    ("overrides", "transport"),
    [
        ([], "alias"),
        (["models.ppo_policy.zero_stage=3"], "handoff"),
        (["models.policy.dtype=bf16"], "handoff"),
        (["models.policy.sync_frequency=2"], "handoff"),
        (["models.ppo_policy.lora.rank=2"], "alias"),
        (["models.ppo_policy.lora={rank:2,sync:merged}"], "handoff"),
        (["models.ppo_policy.lora.rank=2", "models.ppo_policy.zero_stage=3"], "handoff"),
        (["models.policy.engine=sglang"], "handoff"),
        (["runtime.weight_sync=copy"], "handoff"),
        (["runtime.colocation=[]"], "broadcast"),
        (["models.ppo_policy.num_gpu=2"], "broadcast"),
        (["runtime.weight_sync=disk"], "disk"),
    ],
)
def test_weights_are_shared_only_where_that_is_safe(overrides, transport):
    assert next(step for step in plan(*overrides).phases["train"] if step.id == "sync.policy").transport == transport


def test_under_lora_the_reference_is_the_trainers_base():
    assert plan("models.ppo_policy.lora.rank=2").models["reference"].spec.shares == "ppo_policy"
    assert plan().models["reference"].spec.shares is None


@pytest.mark.parametrize(
    ("split", "sharing"),
    [
        (["ppo_policy.sequence_parallel_size"], {"policy"}),
        (["ppo_policy.sequence_parallel_size", "reference.sequence_parallel_size"], {"policy", "reference"}),
        (["reference.sequence_parallel_size"], {"policy"}),
        (["ppo_policy.expert_model_parallel_size"], set()),
        (["ppo_policy.expert_model_parallel_size", "reference.expert_model_parallel_size"], {"reference"}),
    ],
)
def test_a_model_shares_only_a_trainer_that_is_split_as_it_needs(split, sharing):
    overrides = [f"models.{name}.num_gpu=2" for name in ("policy", "ppo_policy", "reference")]
    overrides += ["workflow=grpo", "models.ppo_policy.lora.rank=2", *(f"models.{key}=2" for key in split)]
    config = load_config(["+experiment=tiny", *overrides])
    stages = [node.stage for node in stage_graphs(config, Hardware("cpu"))["train"].values()]
    placement = place(resolve_models(stages, config, Hardware("cpu")), config)
    assert {name for name, placed in placement.models.items() if placed.spec.shares} == sharing


def test_nodes_come_from_the_topology_not_from_ranks():
    """A node computed from the rank alone is wrong for models of unequal size."""
    node_of = assign_nodes({"trainer": Pool(4, 4), "engines": Pool(12, 4)}, [8, 8], "cuda")
    assert [node_of["engines", slot] for slot in (0, 4, 8)] == [0, 1, 1]


def test_tensor_parallel_groups_stay_inside_nodes_of_any_size():
    node_of = assign_nodes({"single": Pool(3, 1), "split": Pool(8, 4)}, [3, 6, 4], "cuda")
    assert [node_of["split", slot] for slot in range(8)] == [1] * 4 + [2] * 4
    with pytest.raises(Refusal, match=r"4 GPUs on one node; available on any one node: 3"):
        assign_nodes({"split": Pool(8, 4)}, [3, 3, 3], "cuda")
