"""The plan of a run that samples in rounds."""

import random
import shlex
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from conf.errors import Refusal
from conf.load import load_config
from flows.plan.compiler.compile import compile_plan
from flows.plan.compiler.verify import UnsoundPlan, verify_rounds
from flows.plan.hardware import plan_for
from flows.plan.render import as_json, as_mermaid, as_text
from tests.plan.test_schedule import memory_of, random_configs, run_in_random_order
from tests.support.rounds import AHEAD, REFILL, SMALL, WAYS


def config_of(*overrides, experiment="tiny"):
    return load_config([f"+experiment={experiment}", *overrides])


def stages_of(part):
    return [step.stage for step in part if step.kind == "run"]


@pytest.mark.parametrize("experiment", ["tiny", "sentiment", "gsm8k", "llama8b", "llama70b"])
def test_on_shared_slots_running_ahead_is_refused_with_a_placement_that_works(experiment):
    with pytest.raises(Refusal, match="shares slots") as refused:
        plan_for(config_of("runtime.max_staleness=1", experiment=experiment))
    advice = shlex.split(str(refused.value).splitlines()[-1])
    plan = plan_for(config_of("runtime.max_staleness=1", *advice, experiment=experiment))
    assert plan.fits is not False
    assert plan.models["policy"].places.isdisjoint(plan.models["ppo_policy"].places)
    if experiment.startswith("llama"):
        assert plan.placement.total_gpus == plan_for(config_of(experiment=experiment)).placement.total_gpus


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([*AHEAD, "algorithm.recompute_logprobs=never"], "leaves out the correction"),
        ([*AHEAD, "models.policy.sync_frequency=2"], "both say which weights sample"),
        (["runtime.refill=true"], "drops none.*\n.*drop_uniform_groups"),
        ([*REFILL, "+workflow.stages.filter.reads=[advantages]"], "cannot decide by stage"),
        (["sampling.tokens_per_round=4", "+workflow.stages.reward.reads=[token_versions]"], "an evaluation lacks"),
        ([*REFILL, "runtime.num_data_epochs=1"], "cannot say when"),
        (
            ["sampling.tokens_per_round=4", "workflow.stages.generation.op=tests.cluster.faults:generation"],
            "built-in op",
        ),
    ],
)
def test_what_cannot_have_its_effect_is_refused(overrides, words):
    with pytest.raises(Refusal, match=words):
        plan_for(config_of(*overrides))


def test_what_has_slots_apart_runs_ahead_too_unless_refill_may_drop_its_rows():
    apart = ["runtime.colocation=[]", "runtime.max_staleness=1"]
    assert stages_of(plan_for(config_of(*apart)).parts.rollout) == ["generation", "reference", "reward"]
    assert set(stages_of(plan_for(config_of(*apart, *REFILL)).parts.rollout)) == {"generation", "reward", "filter"}


@pytest.mark.parametrize("way", WAYS)
def test_a_workflow_without_the_correction_gets_it(way):
    plan = plan_for(config_of(*SMALL, *WAYS[way], "~workflow.stages.old_logprobs"))
    assert plan.graphs["train"]["policy_update"].stage.recomputes_logprobs
    plan = plan_for(config_of(*SMALL, *WAYS[way], "~workflow.stages.old_logprobs", "runtime.num_training_epoch=2"))
    assert "old_logprobs" in plan.graphs["train"]["policy_update"].producers


def test_every_form_of_the_plan_shows_the_rounds():
    plan = plan_for(config_of(*SMALL, *WAYS["all"]))
    assert as_json(plan)["rounds"]["greatest_lag"] == 1 + 2 + 2
    assert "the rollout of episode e + 1 runs while episode e learns" in as_text(plan)
    assert 'subgraph rollout["rollout, 1 ahead of learning, until the batch is full"]' in as_mermaid(plan)


def test_the_verifier_finds_a_round_that_shares_slots_or_cannot_be_repeated():
    config = config_of("sampling.tokens_per_round=4")
    plan = plan_for(config)
    rest = plan.graphs["train"], memory_of(plan, config), plan.at_rest
    with pytest.raises(UnsoundPlan, match="may run at once"):
        verify_rounds(plan.parts, replace(plan.rounds, max_staleness=1), *rest)
    longer = plan.parts._replace(rollout=plan.parts.rollout + plan.parts.learn[:1])
    with pytest.raises(UnsoundPlan):
        verify_rounds(longer, plan.rounds, *rest)


@settings(max_examples=60)
@given(random_configs(), st.integers(0, 2))
def test_random_graphs_that_run_ahead_stay_within_their_peaks(case, ahead):
    config, hardware = case
    config.runtime.max_staleness = ahead + 1
    for model in config.models.values():
        model.sync_frequency = 1
    try:
        plan = compile_plan(config, hardware)
    except Refusal:
        assume(False)
    planned = max((peak.total for peak in plan.estimate.peaks["train"].values()), default=0)
    assert run_in_random_order(plan, "train", memory_of(plan, config), random.Random(0)) <= planned + 1
