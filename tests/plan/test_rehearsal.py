"""The rehearsal against real tensors, and the plan against the rehearsal."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from conf.catalog import shipped_configs
from conf.errors import Refusal
from conf.load import CONF_DIR, load_config
from flows.plan.estimates.rehearsal import RehearsedStep, overflows, rehearse
from flows.plan.hardware import plan_for
from flows.plan.render_rehearsal import rehearsal_text
from stages.rehearsal.calls import StepUsage
from tests.engines.conftest import alone  # noqa: F401
from tests.support.allocations import live_bytes, most_allocated
from tests.support.planning import planned
from tests.support.processes import ROOT

GPU_EXPERIMENTS = [
    "code_gpu",
    "geometry3k",
    "gsm8k",
    "gsm8k_calculator",
    "llama70b",
    "llama8b",
    "long_context",
    "lora_24gb",
    "qwen3_moe",
]


def beyond_the_margin(steps):
    sizes = {(step["phase"], step["id"]): (step["planned_bytes"], step["peak_bytes"]) for step in steps}
    return {name: (plan, peak) for name, (plan, peak) in sizes.items() if not peak <= plan <= 1.1 * peak}


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    """`llama8b` with two layers."""
    folder = tmp_path_factory.mktemp("llama")
    config = shipped_configs()["meta-llama/Meta-Llama-3-8B-Instruct"] | {"num_hidden_layers": 2}
    (folder / "config.json").write_text(json.dumps(config))
    settings = ["+experiment=llama8b", "workflow=grpo", "models.reward.function=math", f"models.policy.path={folder}"]
    return planned(*settings, "plan.rehearse=true")


def test_a_rehearsal_goes_through_load_inference_update_and_sync_within_the_plan(rehearsed):
    steps = {(step["phase"], step["id"]): step for step in rehearsed["rehearsal"]}
    assert {("start", "load.ppo_policy"), ("train", "reference"), ("train", "sync.policy")} <= set(steps)
    assert all(0 < step["peak_bytes"] <= step["planned_bytes"] for step in steps.values())
    update = steps["train", "policy_update"]
    assert sum(update["held"].values()) == update["peak_bytes"]
    assert update["where"] in update["held"]


def test_zero_3_reduces_each_gradient_once_in_each_micro_batch(rehearsed):
    (update,) = (step for step in rehearsed["rehearsal"] if step["id"] == "policy_update")
    sent = {one["name"]: one for one in update["collectives"]}
    parameters = rehearsed["models"]["ppo_policy"]["estimate"]["parameters"]
    assert (sent["reduce-scatter"]["ranks"], sent["all-gather"]["ranks"]) == (8, 8)
    assert sent["reduce-scatter"]["total_bytes"] == pytest.approx(3 * 2 * parameters, rel=0.01)


@pytest.mark.long
@pytest.mark.parametrize(
    "settings", [{"zero_stage": 0}, {"zero_stage": 2}, {"zero_stage": 3, "gradient_checkpointing": True}], ids=str
)
@pytest.mark.usefixtures("alone")
def test_a_rehearsed_update_has_the_peak_of_a_real_one(tmp_path, settings):
    """In fp32, with LayerNorm and a key head for each query head, a CPU's kernels keep what a GPU's do."""
    from stages.engines.base import RankContext
    from stages.engines.settings import EngineSettings
    from stages.rehearsal.rank import RehearsedRank
    from tests.engines.support import save_model

    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_key_value_heads": 4}
    config = load_config(
        [
            *("workflow=sft", f"models.policy.path={save_model(tmp_path, 'gpt_neox', vocab_size=2000, **shape)}"),
            *("cluster.device=cuda", "models.policy.dtype=fp32", "runtime.bucket_mb=1"),
            *("data.max_prompt_tokens=64", "sampling.max_new_tokens=128", "runtime.train_micro_batch_size=4"),
            *(f"models.policy.{name}={value}" for name, value in settings.items()),
        ]
    )
    plan = plan_for(config)
    (update,) = (one for one in rehearse(plan, config) if one.step.id == "policy_update")
    rank = RehearsedRank(config, RankContext(EngineSettings.of(config), tmp_path), tally=None)
    before = live_bytes()
    rank.worker.load("policy", plan.models["policy"].spec)
    real = live_bytes() - before + most_allocated(lambda: rank.run("policy", trains=True))
    assert update.measured.peak_bytes == pytest.approx(real, rel=0.05)


def test_a_step_that_rehearses_beyond_its_slot_is_named():
    plan = plan_for(load_config(["+experiment=llama8b"]))
    (step,) = (step for step in plan.episode if step.id == "policy_update")
    room = plan.hardware.slot_bytes - plan.estimate.peaks["train"][step.id].total
    fitting = RehearsedStep("train", step, "group", 1e9, StepUsage(int(1e9 + room / 2), "the head", {}, (), ""))
    beyond = replace(fitting, measured=replace(fitting.measured, peak_bytes=int(1e9 + 2 * room)))
    assert not list(overflows(plan, [fitting]))
    assert "Step 'policy_update' rehearsed" in next(overflows(plan, [beyond]))
    assert "the head" in rehearsal_text([beyond])


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["+experiment=tiny"], "for CPU slots"),
        (["+experiment=llama8b", "models.ppo_policy.optimizer.offload=true"], "ppo_policy.optimizer.offload"),
    ],
)
def test_what_cannot_be_rehearsed_is_refused(overrides, reason):
    with pytest.raises(Refusal, match=reason):
        planned(*overrides, "plan.rehearse=true")


@pytest.mark.long
def test_every_shipped_gpu_experiment_is_listed():
    names = sorted(file.stem for file in (CONF_DIR / "experiment").glob("*.yaml"))
    assert [name for name in names if load_config([f"+experiment={name}"]).cluster.device == "cuda"] == GPU_EXPERIMENTS


@pytest.mark.long
@pytest.mark.parametrize("experiment", GPU_EXPERIMENTS)
def test_the_plan_is_at_least_the_rehearsal_and_at_most_a_tenth_more(experiment):
    command = [sys.executable, "-m", "flows.plan", f"+experiment={experiment}", "plan.rehearse=true"]
    plan = json.loads(subprocess.check_output([*command, "plan.format=json"], cwd=ROOT))
    assert any(step["id"] == "policy_update" for step in plan["rehearsal"])
    assert not beyond_the_margin(plan["rehearsal"])
