import json
import subprocess
import sys
from dataclasses import replace

import pytest

from conf.load import load_config
from flows.plan.estimates.footprint import GIB
from flows.plan.estimates.timing import memory_of
from flows.plan.hardware import plan_for
from flows.plan.render import as_mermaid, as_text
from flows.plan.search.fixes import find_fixes

ONE_NODE = ["+experiment=llama70b", "cluster.num_nodes=1", "models.policy.num_gpu=8"]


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
    fixes = find_fixes(plan, config)
    assert plan.fits is False
    assert fixes
    for fix in fixes:
        assert plan_for(load_config([*overrides, *fix.split()])).fits is True, fix


def test_the_smallest_change_comes_first():
    config = load_config(["+experiment=llama70b", "runtime.offload=never"])
    assert find_fixes(plan_for(config), config)[0] == "runtime.offload=auto"


def test_an_unknown_model_is_planned_with_no_verdict():
    plan = plan_for(load_config(["+experiment=llama8b", "models.reward.path=nobody/knows"]))
    assert (plan.fits, plan.placement.total_gpus) == (None, 8)
    assert "the shape of reward" in as_text(plan)


def test_256_gpus_fit_and_every_edge_is_drawn():
    plan = plan_for(load_config(["+experiment=llama70b", "cluster=32x8", "models.policy.num_gpu=256"]))
    assert (plan.fits, plan.placement.total_gpus, len(plan.estimate.host)) == (True, 256, 32)
    assert as_mermaid(plan).count("->") == sum(len(step.after) for step in plan.phases["train"])


@pytest.fixture
def qwen32b(tmp_path):
    sizes = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64, "vocab_size": 152064}
    heads = {"num_attention_heads": 40, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2", **sizes, **heads}))
    return ["workflow=evaluate", "cluster=1x8", f"models.policy.path={tmp_path}", "models.reward.function=math"]


@pytest.mark.parametrize("gpus", [1, 8])
def test_weights_beyond_sglangs_share_do_not_fit_and_the_suggestions_do(qwen32b, gpus):
    overrides = [*qwen32b, f"models.policy.num_gpu={gpus}", "cluster.gpu_memory_gb=79"]
    config = load_config(overrides)
    plan = plan_for(config)
    assert plan.fits is False
    assert "61.0 GiB of weights" in plan.estimate.shortfalls[0]
    fixes = find_fixes(plan, config)
    assert all(any(word in fix for fix in fixes) for word in ("memory_fraction", "tensor_model_parallel_size=2"))
    assert all(plan_for(load_config([*overrides, *fix.split()])).fits for fix in fixes)


def test_sglangs_own_flags_count_in_the_plan(qwen32b):
    def planned(*flags):
        config = load_config(qwen32b)
        config.models["policy"].sglang.args = list(flags)
        return plan_for(config)

    plan = planned("--mem-fraction-static", "0.9", "--max-total-tokens=4Ki")
    assert (plan.fits, plan.estimate.models["policy"]["kv_cache"]) == (True, GIB)  # 256 KiB a token


def test_a_node_may_be_filled_to_where_ray_kills_and_no_further():
    settings = [
        "+experiment=llama70b",
        *(f"models.ppo_{name}.gradient_checkpointing=true" for name in ("policy", "value")),
    ]
    host = plan_for(load_config(settings)).estimate.host[0]
    assert host["loading"] == 8 * 4 * 128256 * 8192  # an embedding in fp32 on each rank, and no mapped files

    def fits(share):
        gigabytes = sum(host.values()) / GIB / share
        return plan_for(load_config([*settings, f"cluster.host_memory_gb={gigabytes}"])).fits

    assert (fits(0.94), fits(0.96)) == (True, False)


def test_only_a_head_that_is_not_linear_makes_whole_logits():
    longer = ["+experiment=gsm8k", "runtime.max_tokens_per_pass=32768", "runtime.train_micro_batch_size=32"]
    packed, plain = (
        memory_of(plan_for(config), config).footprints["ppo_policy"]
        for config in (load_config(longer), load_config([*longer, "runtime.fast_paths=false"]))
    )
    whole = replace(plain, shape=replace(plain.shape, linear_head=False))
    assert packed.computing(True)["logits"] == plain.computing(True)["logits"] < 3 * 2**30
    assert whole.computing(True)["logits"] == 32 * 512 * 151936 * 3 * 4


@pytest.mark.parametrize("experiment", ["llama8b", "llama70b"])
def test_the_llama_experiments_hold_a_whole_episode_in_cache_and_warm_their_critic_up(experiment):
    config = load_config([f"+experiment={experiment}"])
    plan, critic = plan_for(config), config.models["ppo_value"]
    policy, layers = plan.models["policy"], {"llama8b": 32, "llama70b": 80}[experiment]
    episode = config.runtime.sample_per_episode * 2048 * 2 * layers * 1024 * 2
    assert plan.estimate.models["policy"]["kv_cache"] * policy.ranks == pytest.approx(episode, rel=0.1)
    assert (critic.path, critic.optimizer.warmup_steps) == (config.models["reward"].path, 10)


def planned(*overrides):
    return plan_for(load_config(list(overrides)))


def test_split_experts_stay_whole_on_their_ranks_and_their_state_is_sharded_over_all():
    experts, dense = 48 * 128 * 3 * 2048 * 768, 1_541_093_376
    sizes = planned("+experiment=qwen3_moe").estimate.models["ppo_policy"]
    assert sizes["weights"] == 2 * (experts / 8 + dense / 16)
    assert sizes["optimizer"] + sizes["gradients"] == 16 * (experts + dense) / 16
    assert sizes["active_parameters"] == dense + experts * 8 // 128


def test_without_expert_parallelism_whole_layers_of_experts_are_gathered():
    peaks = planned("+experiment=qwen3_moe", "models.ppo_policy.expert_model_parallel_size=1").estimate.peaks["train"]
    layer = 128 * 3 * 2048 * 768 * 2
    fetched_ahead = 2 * (10**9 + 2**27)  # DeepSpeed's limit, and one bucket
    assert peaks["old_logprobs"].held["buffers"] == pytest.approx(layer + fetched_ahead, rel=0.05)
    assert peaks["sync.policy"].held["buffers"] == 6 * (layer * 2 // 3)  # the fused gate and up


def test_sequence_parallelism_and_tiles_shrink_a_long_rows_activations():
    def activations(ranks, tile):
        settings = f"models.ppo_policy={{sequence_parallel_size:{ranks},mlp_tile_tokens:{tile},recomputed_layers:36}}"
        plan = planned("+experiment=long_context", "runtime.max_tokens_per_pass=1024", settings)
        return plan.estimate.peaks["train"]["policy_update"].held["activations"]

    assert activations(4, "null") == activations(1, "null") / 4
    assert activations(1, "null") - activations(1, 1024) == 32768 * 3 * 12288 * 2


def test_rows_that_are_too_long_for_one_rank_are_advised_to_split():
    alone = [f"models.{name}.sequence_parallel_size=1" for name in ("ppo_policy", "reference")]
    config = load_config(["+experiment=long_context", "cluster.gpu_memory_gb=39", *alone])
    assert any("ppo_policy.sequence_parallel_size=4" in fix for fix in find_fixes(plan_for(config), config))


def test_lora_fits_24_gb_only_with_one_copy_of_the_weights():
    assert planned("+experiment=lora_24gb").fits is True
    assert planned("+experiment=lora_24gb", "runtime.weight_sync=copy").fits is False
