import json
import math
import shlex
from functools import reduce
from itertools import product
from operator import or_

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conf.catalog import shipped_configs
from conf.errors import Refusal
from conf.load import load_config
from conf.schema.setting import walk
from flows.launch.checks import check_run
from flows.launch.layout import chooser_for
from flows.plan.estimates.timing import with_timing
from flows.plan.hardware import hardware_for, plan_for
from flows.plan.search.branch_and_bound import Search
from flows.plan.search.changes import as_overrides
from flows.plan.search.choosing import best_few
from flows.plan.search.layouts import is_searched
from tests.support.planning import grpo, planned, printed

SEARCH = "plan.search=true"
EIGHT_B, MIXTURE = "Qwen/Qwen3-8B", "Qwen/Qwen3-30B-A3B"
DENSE_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64}


def chooser_of(overrides, **sources):
    config = load_config([*overrides, SEARCH], **sources)
    return chooser_for(config, hardware_for(config), None)


def values(config):
    return {key: value for key, value, _ in walk(config)}


@pytest.mark.parametrize(
    ("model", "changes", "overrides", "gpus"),
    [
        (EIGHT_B, {}, ["cluster=1x8"], 8),
        pytest.param(EIGHT_B, DENSE_32B, ["cluster=2x8", "sampling.max_new_tokens=16384"], 16, marks=pytest.mark.long),
        pytest.param(MIXTURE, {}, ["cluster=2x8"], 16, marks=pytest.mark.long),
    ],
)
def test_a_search_fills_the_cluster_and_its_overrides_give_the_same_plan(tmp_path, model, changes, overrides, gpus):
    (tmp_path / "config.json").write_text(json.dumps(shipped_configs()[model] | changes))
    given = grpo(tmp_path, *overrides)
    assert plan_for(load_config(given)).fits is False
    searched = planned(*given, SEARCH)
    assert (searched["fits"], searched["total_gpus"]) == (True, gpus)
    again = planned(*given, *searched["overrides"])
    assert all(again[key] == searched[key] for key in ("steps", "models", "seconds_per_episode"))
    assert "runtime.max_staleness=1" in searched["search"]["running_ahead"]["overrides"]
    assert not any("max_staleness" in override for override in searched["overrides"])


@pytest.mark.long
def test_llama70b_is_searched_on_256_gpus():
    searched = planned("+experiment=llama70b", "cluster=32x8", SEARCH)
    assert (searched["fits"], searched["total_gpus"]) == (True, 256)


PINS = [
    *("models.ppo_policy.zero_stage=2", "models.ppo_policy.gradient_checkpointing=false", "models.policy.num_gpu=2"),
    *("runtime.offload=always", "runtime.max_tokens_per_pass=4096", "models.ppo_policy.lora.rank=16"),
    *("runtime.max_staleness=1", "runtime.fast_paths=false", "runtime.colocation=[[policy,ppo_policy]]"),
]
cases = st.builds(
    lambda model, workflow, nodes, gpus, memory, tokens, pins: [
        *(f"workflow={workflow}", f"models.policy.path={model}", "models.reward.function=math", "cluster=1x8"),
        *(f"cluster.num_nodes={nodes}", f"cluster.gpus_per_node={gpus}", f"cluster.gpu_memory_gb={memory}"),
        *(f"sampling.max_new_tokens={tokens}", *pins),
    ],
    st.sampled_from([EIGHT_B, "Qwen/Qwen2.5-7B-Instruct", MIXTURE]),
    st.sampled_from(["grpo", "ppo", "rloo", "online_dpo"]),
    st.sampled_from([2, 1, 3]),
    st.sampled_from([8, 4, 6]),
    st.sampled_from([79, 39, 140]),
    st.sampled_from([512, 8192]),
    st.lists(st.sampled_from(PINS), max_size=2, unique=True),
)


def check_proposals(overrides):
    """Each is loaded anew from its overrides. Compiling it runs the verifier."""
    chooser = chooser_of(overrides)
    found, before = chooser.search(budget=16), values(load_config(overrides))
    for candidate in best_few(found, chooser.check) if found.candidates else ():
        config = load_config([*overrides, *as_overrides(chooser.overrides(candidate))])
        plan = with_timing(plan_for(config), config)
        check_run(config, plan, weights="skip")
        assert (plan.fits, plan.timing.episode) == (True, pytest.approx(candidate.seconds))
        differing = {key for key, value in values(config).items() if value != before[key]}
        assert all(map(is_searched, differing))
        assert not differing & {override.partition("=")[0] for override in overrides}
    return bool(found.candidates)


@pytest.mark.parametrize("examples", [8, pytest.param(200, marks=pytest.mark.long)])
def test_every_proposed_layout_can_be_launched_and_changes_only_the_layout(examples):
    outcomes = []
    settings(max_examples=examples)(given(cases)(lambda overrides: outcomes.append(check_proposals(overrides))))()
    assert sum(outcomes) >= examples / 3


def exhaustive(chooser):
    """Compiles every layout, with no bound and none left out."""
    search = Search(chooser.config, chooser.hardware, sum(chooser.hardware.nodes), chooser.kept)
    layouts, limit = search.layouts, chooser.hardware.slot_bytes * (1 - chooser.config.plan.headroom)
    candidates = [
        search.evaluate(reduce(or_, setups, placement | batches), limit)
        for (placement, _, slots), batches in product(layouts.placements(), layouts.micro_batches(search.lengths))
        for setups in product(*(layouts.setups(name, slots[name]) for name in layouts.specs))
    ]
    fitting = sorted(filter(None, candidates), key=lambda one: one.seconds)
    return next((one.seconds for one in fitting if one.passes(chooser.check)), math.inf), len(candidates)


SMALL = [
    *("cluster=1x8", "models.policy.sglang.memory_fraction=0.45", "runtime.max_tokens_per_pass=8192"),
    *("models.ppo_policy.optimizer.offload=false", "models.ppo_policy.tensor_model_parallel_size=1"),
]


@pytest.mark.parametrize(
    "overrides",
    [
        [*SMALL, "cluster.gpus_per_node=4", "algorithm.kl_coef=0"],
        [*SMALL, "cluster.gpus_per_node=2", "models.ppo_policy.lora.rank=16", "cluster.gpu_memory_gb=44.5"],
        pytest.param(["cluster=1x8", "cluster.gpus_per_node=2"], marks=pytest.mark.long),
        pytest.param([*SMALL, "cluster.gpus_per_node=4", "sampling.max_new_tokens=4096"], marks=pytest.mark.long),
        pytest.param([*SMALL, "runtime.max_staleness=1"], marks=pytest.mark.long),
    ],
)
def test_the_best_is_that_of_an_exhaustive_search(overrides):
    chooser = chooser_of(grpo(EIGHT_B, *overrides))
    found, (least, count) = chooser.search(), exhaustive(chooser)
    # The search then gives its best layout a number of recomputed layers, which is none of the layouts' choices.
    listed = next(one for one in found.candidates if one.change["models.ppo_policy.recomputed_layers"] is None)
    assert found.candidates[0].seconds <= listed.seconds == pytest.approx(least)
    assert found.compiled < count


def test_a_layout_that_recomputes_to_save_offloads_recomputes_no_more_than_it_must():
    kept = [
        "runtime.max_tokens_per_pass=8192",
        "models.ppo_policy.zero_stage=2",
        "models.policy.tensor_model_parallel_size=8",
    ]
    best, with_all, *_ = (
        chooser_of(["+experiment=llama8b", "runtime.sample_per_episode=128", *kept]).search(40).candidates
    )
    assert with_all.change["models.ppo_value.gradient_checkpointing"]
    assert 0 < best.plan.estimate.models["ppo_value"]["recomputed_layers"] < 32
    assert best.seconds < with_all.seconds
    assert [step.id for step in best.plan.episode] == [step.id for step in with_all.plan.episode]


def test_a_default_that_is_typed_or_stands_in_a_users_file_is_kept(tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "# @package _global_\nmodels: {ppo_policy: {gradient_checkpointing: false}}\n"
    (tmp_path / "experiment" / "mine.yaml").write_text(text)
    key = "models.ppo_policy.gradient_checkpointing"
    assert key not in chooser_of(grpo(EIGHT_B, "cluster=1x8")).kept
    for way in (f"{key}=false", "+experiment=mine", f"plan.keep=[{key}]"):
        assert key in chooser_of(grpo(EIGHT_B, "cluster=1x8", way), config_dir=str(tmp_path)).kept


def test_a_shipped_experiments_layout_is_free_and_the_search_is_no_slower():
    chooser = chooser_of(["+experiment=qwen3_moe"])
    assert not any(map(is_searched, chooser.kept))
    assert chooser.search(16).candidates[0].seconds <= planned("+experiment=qwen3_moe")["seconds_per_episode"]


@pytest.mark.parametrize(
    "overrides",
    [
        grpo(EIGHT_B, "cluster=1x8"),  # does not fit
        grpo(EIGHT_B, "cluster=1x8", "models.ppo_policy.lora.rank=8"),  # fits one GPU of eight
    ],
)
def test_a_plan_that_does_not_fit_or_leaves_gpus_idle_gives_a_line_that_does_neither(overrides):
    advice = planned(*overrides)["advice"]
    assert "1 of the cluster's 8 GPUs" in advice[0]
    plan = plan_for(load_config([*overrides, *shlex.split(advice[-1])]))
    assert (plan.fits, plan.placement.total_gpus) == (True, 8)


def test_a_plan_that_fits_and_fills_its_gpus_has_no_advice():
    assert planned("+experiment=llama8b")["advice"] == []


def test_where_nothing_fits_the_search_says_what_would():
    too_few = grpo(MIXTURE, "cluster=1x8", "cluster.gpus_per_node=2", "cluster.host_memory_gb=256")
    line = chooser_of(too_few).why_none()[-1]
    assert chooser_of([*too_few, line.split()[-1].rstrip(".")]).search(16).candidates
    pinned = grpo(EIGHT_B, "cluster=1x8", "models.ppo_policy.num_gpu=1", "models.ppo_policy.optimizer.offload=false")
    assert "could choose what you have set: models.ppo_policy.num_gpu" in printed(*pinned, SEARCH)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["cluster=1x8", "plan.keep=[runtime.ofload]"], "runtime.offload"),
        (["cluster.device=cuda", "cluster.gpus_per_node=8", "cluster.num_nodes=2"], "cluster.gpu_memory_gb"),
        (["cluster=1x8", "models.policy.path=null"], "the shape of models.policy"),
    ],
)
def test_a_search_names_what_it_lacks(overrides, cause):
    with pytest.raises(Refusal, match=cause):
        printed(*grpo(EIGHT_B, *overrides, SEARCH))
