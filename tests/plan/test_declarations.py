"""The planner knows an op only by its declaration, so a user's stage that passes one on is planned as that op."""

import ast
from copy import deepcopy
from dataclasses import replace
from functools import cache

import pytest

from conf.errors import Refusal
from conf.load import load_config, options
from flows.launch.checks import check_effects
from flows.plan.compiler.compile import stage_graphs
from flows.plan.hardware import plan_for
from flows.plan.render import as_json
from flows.plan.types import Hardware
from stages import built_in, stage
from stages.ops.registry import built_in_ops
from stages.stage import column_names
from tests.support.processes import ROOT
from tests.support.wrapped import wrap

APART = "runtime.colocation=[[policy,reward],[reference,value,ppo_policy,ppo_value]]"
ROUNDS = ["runtime.max_staleness=1", "sampling.tokens_per_round=3", "algorithm.drop_truncated=true"]
SAMPLING_WORKFLOWS = ["ppo", "grpo", "rloo", "reinforce_pp", "online_dpo", "distill"]
OTHER_VALUES = ["algorithm.gae_lambda=0.5", "algorithm.dpo_beta=0.3", "algorithm.cispo_cap=2", "sampling.top_k=5"]
TOOLS = "rollout.tools=calculator"
CPU = Hardware("cpu")


@cache
def _loaded(overrides):
    return load_config(["+experiment=tiny", *overrides])


def tiny(*overrides):
    return deepcopy(_loaded(overrides))


def planned(config):
    """Return the plan's JSON, its bound stages under the built-in names, and what is said of idle settings."""
    plan = plan_for(config)
    stages = [replace(one, op=one.op.rpartition(":")[2]) for one in plan.stages]
    try:
        return as_json(plan), stages, check_effects(config, plan)
    except Refusal as refusal:
        return as_json(plan), stages, str(refusal)


def assert_planned_alike(*overrides):
    config = tiny(*overrides)
    wrap(config)
    expected = planned(tiny(*overrides))
    assert planned(config) == expected
    return expected


@pytest.mark.parametrize("workflow", options("workflow"))
def test_wrapped_ops_get_the_same_plan_and_the_same_refusal_of_idle_settings(workflow):
    another_reference = ["models.reference.path=random:qwen2"]  # the next test has one that equals the policy
    *_, refusal = assert_planned_alike(f"workflow={workflow}", *OTHER_VALUES, *another_reference)
    assert "algorithm.cispo_cap" in refusal


@pytest.mark.parametrize("unwrapped", ["generate", "logprobs"])
def test_a_wrapper_is_never_passed_over_for_the_samplers_logprobs(unwrapped):
    config = tiny()
    assert "as_sampled" in plan_for(config).graphs["train"]["reference"].stage.reads
    wrap(config, but=[unwrapped])
    assert "as_sampled" not in plan_for(config).graphs["train"]["reference"].stage.reads


@pytest.mark.parametrize("workflow", SAMPLING_WORKFLOWS)
def test_wrapped_ops_get_the_same_rounds(workflow):
    colocation = APART.replace("reference", "teacher") if workflow == "distill" else APART
    settings = [f"workflow={workflow}", *ROUNDS, colocation, "runtime.refill=true"]
    without_correction = [] if workflow == "online_dpo" else ["~workflow.stages.old_logprobs"]
    plan, stages, _ = assert_planned_alike(*settings, *without_correction)
    assert ("tied" in plan["rounds"]["drops"]) == (workflow in ("grpo", "rloo", "online_dpo"))
    assert any(one.name == "old_logprobs" for one in stages) == bool(without_correction)


def test_a_wrapped_sum_runs_ahead_and_takes_the_rollouts_reward():
    summed = "{op:weighted_sum,reads:[part],args:{weights:{part:2.0}}}"
    settings = ["+workflow.stages.reward.rename.score=part", f"+workflow.stages.total={summed}"]
    settings += ["rollout.agent=agent.py:run", "runtime.max_staleness=1", APART]
    config = tiny(*settings)
    wrap(config, but=["generate"])
    plan = plan_for(config)
    total = plan.graphs["train"]["total"].stage
    assert (total.op, total.args["weights"]) == ("tests.support.wrapped:weighted_sum", {"part": 2, "score_rollout": 1})
    assert "total" in plan.rounds.stages


def test_the_shipped_workflows_leave_out_only_the_ops_that_the_planner_adds():
    used = set().union(*(wrap(tiny(f"workflow={workflow}", *OTHER_VALUES)) for workflow in options("workflow")))
    assert set(built_in_ops()) - used == {"weighted_sum", "converse"}


@pytest.mark.parametrize("op", ["generate", "converse"])
def test_a_wrapper_that_turns_would_never_call_is_refused(op):
    config = tiny(TOOLS)
    config.workflow.stages["generation"].op = f"tests.support.wrapped:{op}"
    with pytest.raises(Refusal, match=f"'generation' samples with tests.support.wrapped:{op}, which would never be"):
        stage_graphs(config, CPU)


def test_a_wrapper_of_a_reward_that_is_not_set_is_refused():
    config = tiny("rollout.agent=agent.py:run", "models.reward.path=null")
    wrap(config, but=["generate"])
    with pytest.raises(Refusal, match=r"would never call tests\.support\.wrapped:score"):
        stage_graphs(config, CPU)


@stage(like=built_in("group_advantage").adding(reads=["row"], settings=["algorithm.gamma"]), compares=None)
def changed_advantage(batch, context): ...


@stage(like=built_in("generate").adding(writes=["mood"]))
def wider_generate(batch, context): ...


@stage(reads=["score"], settings=["algorithm.gama"])
def misspelt(batch, context): ...


@stage(reads=["prompt_ids", "response_ids"], needs="logprobs", trains=True, needs_old_logprobs=True)
def own_update(batch, context): ...


def using(*overrides, **ops):
    config = tiny("workflow=grpo", *overrides)
    for name, op in ops.items():
        config.workflow.stages[name].op = f"{__name__}:{op}"
    return config


def test_a_wrapper_adds_to_some_fields_and_overrides_others():
    config = using("algorithm.gamma=0.5", advantage="changed_advantage")
    plan = plan_for(config)
    assert {"row", "score"} <= set(plan.graphs["train"]["advantage"].stage.reads)
    assert check_effects(config, plan) == []
    with pytest.raises(Refusal, match="no stage of it declares that it `compares`"):
        plan_for(using("runtime.refill=true", advantage="changed_advantage"))


def test_added_columns_join_those_that_depend_on_the_settings():
    assert column_names(wider_generate.writes, tiny("algorithm.replay_routing=true"))[-3:] == (
        "routed_experts",
        "allowed",
        "mood",
    )
    with pytest.raises(Refusal, match=r"tokens_per_round joins .* 'mood'"):
        plan_for(using("sampling.tokens_per_round=3", generation="wider_generate"))


def test_an_update_of_ones_own_gets_old_logprobs_and_the_inputs_that_travel_with_a_response():
    settings = ["~workflow.stages.old_logprobs", "sampling.tokens_per_round=3", "algorithm.replay_routing=true"]
    graph = stage_graphs(using(*settings, policy_update="own_update"), CPU)["train"]
    assert {"old_logprobs", "routed_experts"} <= set(graph["policy_update"].stage.reads.values())
    assert "routed_experts" in graph["old_logprobs"].stage.reads.values()
    assert "routed_experts" not in graph["reference"].stage.reads


def test_a_wrong_declaration_is_refused():
    with pytest.raises(Refusal, match=r"'algorithm\.gama', which is no setting.*algorithm\.gamma"):
        stage_graphs(using(advantage="misspelt"), CPU)
    for wrong in ({"compares": True}, {"reads": "score"}, {"continues": True}, {"needs_old_logprobs": True}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            stage(**wrong)(print)


# flows/report/side_by_side.py reads the settings of stored runs, whose code may be gone.
MAY_NAME_OPS = {"flows/report/side_by_side.py"}
ALSO_COLUMNS = {"score", "logprobs", "values", "teacher_logprobs", "reverse_kl", "pass_at_k"}


def _names_an_op(node):
    """Return whether `node` compares an op's name, or lists such names."""
    if isinstance(node, ast.Compare):
        parts = [node.left, *node.comparators]
    elif isinstance(node, ast.Tuple | ast.List | ast.Set):
        parts = [part for part in node.elts if isinstance(part, ast.Constant)]
    elif isinstance(node, ast.SetComp):
        parts = [node.elt]
    else:
        return False
    names = set(built_in_ops()) - ALSO_COLUMNS
    return any(
        getattr(part, "value", None) in names or ast.unparse(part).endswith((".op", "['op']", ".get('op')"))
        for part in parts
    )


def test_only_the_registry_looks_at_the_name_of_an_op():
    files = [file for package in ("conf", "flows", "stages") for file in (ROOT / package).rglob("*.py")]
    found = {
        str(file.relative_to(ROOT)) for file in files if any(map(_names_an_op, ast.walk(ast.parse(file.read_text()))))
    }
    assert found <= {"stages/ops/registry.py", *MAY_NAME_OPS}
    assert "stages/ops/registry.py" in found
