import json
import subprocess
import sys

import pytest

from conf.catalog import shipped_configs
from conf.load import load_config
from flows.plan.hardware import plan_for
from flows.plan.mends import find_mends
from flows.plan.render import as_mermaid, as_text
from flows.plan.shapes import find_shape

ONE_NODE = ["+experiment=llama70b", "cluster.num_nodes=1", "models.policy.num_gpu=8"]
OTHER_FAMILIES = [
    {
        "model_type": family,
        "vocab_size": 99,
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "intermediate_size": 48,
        **more,
    }
    for family, more in [
        ("gpt_neox", {}),
        ("qwen3", {"head_dim": 16, "num_key_value_heads": 2}),
        ("mistral", {"num_key_value_heads": 2}),
    ]
]


def test_llama_70b_has_its_published_size():
    assert find_shape("meta-llama/Meta-Llama-3-70B-Instruct").parameters() == 70_553_706_496


def test_parameter_counts_are_those_of_transformers(tmp_path):
    import torch
    import transformers

    for config in [*{json.dumps(config): config for config in shipped_configs().values()}.values(), *OTHER_FAMILIES]:
        (tmp_path / "config.json").write_text(json.dumps(config))
        scores = "num_labels" in config or "id2label" in config
        auto = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            model = auto.from_config(transformers.AutoConfig.for_model(**config))
        counted = find_shape(str(tmp_path)).parameters("score" if scores else "lm")
        assert counted == pytest.approx(model.num_parameters(), abs=2), config


def test_the_command_plans_llama70b_offline_and_without_the_heavy_libraries():
    script = (
        "import sys; from flows.plan.__main__ import main; main();"
        "assert not {'torch', 'ray', 'prefect', 'transformers'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, "+experiment=llama70b", "plan.format=json"]
    plan = json.loads(subprocess.check_output(command, env={"HF_HUB_OFFLINE": "1"}))
    assert (plan["total_gpus"], plan["fits"]) == (32, True)
    assert all(model["slots"] == list(range(32)) and model["pool"] for model in plan["models"].values())
    assert all({"id", "kind", "model", "stage", "after"} <= set(step) for step in plan["steps"])
    assert {step["kind"] for step in plan["steps"]} == {"onload", "run", "offload", "sync"}


def test_a_plan_that_does_not_fit_names_step_slot_and_shortfall():
    plan = plan_for(load_config(ONE_NODE))
    assert plan.fits is False
    assert all(
        words in plan.estimate.shortfalls[0] for words in ("'policy_update'", "slot 0", "GiB short", "optimizer")
    )


@pytest.mark.parametrize(
    "overrides",
    [
        ONE_NODE,
        ["+experiment=llama70b", "cluster.num_nodes=1"],
        ["+experiment=llama70b", "runtime.offload=never"],
        ["+experiment=llama70b", "cluster.host_memory_gb=700"],
        ["+experiment=llama8b", "models.ppo_policy.zero_stage=0", "models.ppo_policy.dtype=fp32"],
    ],
)
def test_every_suggested_change_really_fits(overrides):
    config = load_config(overrides)
    plan = plan_for(config)
    mends = find_mends(plan, config)
    assert plan.fits is False
    assert mends
    for mend in mends:
        assert plan_for(load_config([*overrides, *mend.split()])).fits is True, mend


def test_the_smallest_change_comes_first():
    config = load_config(["+experiment=llama70b", "runtime.offload=never"])
    assert find_mends(plan_for(config), config)[0] == "runtime.offload=auto"


def test_an_unknown_model_is_planned_with_no_verdict():
    plan = plan_for(load_config(["+experiment=llama8b", "models.reward.path=nobody/knows"]))
    assert (plan.fits, plan.placement.total_gpus) == (None, 8)
    assert "the shape of reward" in as_text(plan)


def test_256_gpus_fit_and_every_edge_is_drawn():
    plan = plan_for(load_config(["+experiment=llama70b", "cluster=32x8", "models.policy.num_gpu=256"]))
    assert (plan.fits, plan.placement.total_gpus, len(plan.estimate.host)) == (True, 256, 32)
    assert as_mermaid(plan).count("->") == sum(len(step.after) for step in plan.phases["train"])
