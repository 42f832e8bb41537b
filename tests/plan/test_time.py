import re
from dataclasses import replace

import numpy as np
import pytest

from conf.catalog import shipped_configs
from conf.errors import Refusal
from conf.load import load_config
from flows.plan.estimates.fitting import fit_factors
from flows.plan.estimates.lengths import Lengths, expected_lengths
from flows.plan.estimates.rates import GPUS, rates_for
from flows.plan.estimates.timing import causes_by_step, memory_of, totals, with_timing
from flows.plan.hardware import plan_for
from tests.support.planning import planned, printed

LLAMA = "+experiment=llama8b"
APART = [
    *("cluster=2x8", "runtime.offload=auto", "+experiment=gsm8k", "models.policy.num_gpu=8"),
    "runtime.colocation=[[policy],[reference,ppo_policy]]",
]


def timed(*overrides):
    config = load_config(list(overrides))
    return with_timing(plan_for(config), config)


def seconds(step, *overrides):
    return timed(*overrides).timing.seconds(step)


def test_an_update_has_the_operations_that_torch_counts():
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoConfig, AutoModelForCausalLM

    name, tokens = "Qwen/Qwen3-8B", 256
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shipped_configs()[name]))
    embedded = torch.empty(1, tokens, model.config.hidden_size, device="meta", requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=embedded, attention_mask={"full_attention": None}).logits.sum().backward()

    config = load_config(
        [
            *("workflow=sft", "cluster=1x8", f"models.policy.path={name}", "runtime.sample_per_episode=1"),
            *(f"data.max_tokens={tokens}", "plan.prompt_tokens=1", f"plan.response_tokens={tokens}"),
            "models.policy.gradient_checkpointing=false",
        ]
    )
    plan = with_timing(plan_for(config), config)
    (update,) = (step.id for step in plan.episode if step.kind == "run")
    flops = plan.timing.steps[update]["compute"] * rates_for(config, plan.hardware, 1).training_flops
    assert flops == pytest.approx(counter.get_total_flops(), rel=0.03)


@pytest.mark.parametrize("response", [100, 1000, 3000])
def test_the_longest_response_and_the_mean_context_are_those_of_drawn_lengths(response):
    lengths = Lengths(50, response, 4096)
    drawn = np.minimum(np.random.default_rng(0).geometric(lengths.end_chance, (2000, 64)), 4096)
    assert drawn.mean() == pytest.approx(response, rel=0.03)
    assert drawn.max(axis=1).mean() == pytest.approx(lengths.longest(64), rel=0.1)
    assert 50 + (drawn**2 / 2).sum() / drawn.sum() == pytest.approx(lengths.context, rel=0.03)


def test_the_json_has_every_steps_seconds_and_the_runs_hours():
    plan = planned(LLAMA)
    episode, time = plan["seconds_per_episode"], plan["time"]
    stages = [step["seconds"] for step in plan["steps"] if step["kind"] == "run" and step["model"]]
    assert sum(stages) < episode <= sum(step["seconds"] for step in plan["steps"])  # the models share all slots
    assert time["range"][0] < episode < time["range"][1]
    assert (time["hours"], time["gpu_hours"]) == pytest.approx((200 * episode / 3600, 8 * 200 * episode / 3600))
    assert time["bottleneck"] == max(plan["steps"], key=lambda step: step["seconds"])["id"]
    assert list(time["idle_share"].values()) == pytest.approx([1 - sum(stages) / episode])


def test_the_text_says_what_the_time_rests_on():
    guessed, told = printed(LLAMA), printed(LLAMA, "plan.prompt_tokens=100", "plan.response_tokens=300")
    assert all(words in guessed for words in ("GPU-hours", "bottleneck", "h100", "no GPU run has confirmed", "Guessed"))
    assert "prompts of 100 tokens and responses of 300" in told
    assert "Guessed" not in told


def test_a_short_run_is_given_in_seconds():
    short = (LLAMA, "runtime.num_episode=1", "plan.prompt_tokens=10", "plan.response_tokens=10")
    given = re.search(r"the run +([\d.]+) s for 1 episode\n", printed(*short))
    assert float(given[1]) == pytest.approx(planned(*short)["seconds_per_episode"], rel=0.1)


def test_pools_work_side_by_side():
    together = ["+experiment=gsm8k", "cluster=4x8", "models.policy.num_gpu=8"]
    timing = timed(*together, "runtime.colocation=[[policy],[reference],[ppo_policy]]").timing
    shorter = min(timing.seconds("reference"), timing.seconds("old_logprobs"))
    assert timing.episode < sum(totals(timing.steps).values()) - shorter / 2


def test_an_update_is_charged_for_the_old_logprobs_that_its_first_step_does_not_give():
    grpo = ["+experiment=gsm8k", "cluster=1x8", "algorithm.kl_coef=0", "runtime.train_global_batch_size=null"]
    as_a_stage = "workflow.stages.old_logprobs.when=true"
    for epochs, share in ((1, 0), (2, 1)):
        settings = [*grpo, f"runtime.num_training_epoch={epochs}"]
        more = seconds("policy_update", *settings) - seconds("policy_update", *settings, as_a_stage)
        assert more == pytest.approx(share * seconds("old_logprobs", *settings, as_a_stage), rel=0.3)


def test_running_ahead_hides_the_shorter_of_rollout_and_learning():
    behind, ahead = timed(*APART).timing, timed(*APART, "runtime.max_staleness=1").timing
    rollout, learning = ahead.seconds("generation"), ahead.seconds("policy_update")
    assert max(rollout, learning) < ahead.episode < behind.episode - min(rollout, learning) / 2


def test_more_gpus_do_not_shorten_the_longest_response():
    few, many = ([LLAMA, "cluster=32x8", f"models.policy.num_gpu={gpus}"] for gpus in (64, 128))
    assert seconds("generation", *many) > 0.8 * seconds("generation", *few)


@pytest.mark.parametrize(
    ("step", "slower"),
    [
        ("policy_update", "cluster.gpu=a100"),
        ("policy_update", "cluster.peak_tflops=300"),
        ("policy_update", "cluster.link_gb_per_s=2"),
        ("policy_update", "cluster.network_gb_per_s=0.5"),
        ("policy_update", "models.ppo_policy.optimizer.offload=true"),
        ("policy_update", "runtime.num_training_epoch=2"),
        ("policy_update", "plan.prompt_tokens=1000"),
        ("generation", "plan.response_tokens=1000"),
        ("generation", "cluster.gpu=l40s"),
    ],
)
def test_what_slows_a_step_down_shows(step, slower):
    settings = [LLAMA, "cluster=2x8", "models.policy.num_gpu=16"]
    assert seconds(step, *settings, slower) > 1.1 * seconds(step, *settings)


def test_offloading_takes_time_and_the_disk_more():
    settings = ["+experiment=gsm8k", "runtime.offload=always"]
    assert timed(*settings, "runtime.offload_to=disk").timing.episode > 1.1 * timed(*settings).timing.episode


@pytest.mark.parametrize("name", GPUS)
def test_every_profile_can_be_named(name):
    assert timed(LLAMA, f"cluster.gpu={name}").timing.profile == name


def test_a_deadline_that_is_too_short_is_named_with_one_that_is_not():
    assert planned(LLAMA)["time"]["warnings"] == []
    warnings = planned(LLAMA, "runtime.step_timeout_s=5")["time"]["warnings"]
    assert any("'policy_update' would pass its deadline" in warning for warning in warnings)
    enough = max(int(re.search(r"to (\d+)\.$", warning)[1]) for warning in warnings)
    assert planned(LLAMA, f"runtime.step_timeout_s={enough}")["time"]["warnings"] == []


def test_a_mean_above_its_limit_is_refused():
    with pytest.raises(Refusal, match=r"plan\.response_tokens is 2000, but no response has more than 1024"):
        timed(LLAMA, "plan.response_tokens=2000")


def test_a_model_of_unknown_shape_has_no_time():
    assert timed(LLAMA, "models.reward.path=nobody/knows").timing is None


def test_rates_fitted_to_one_plan_predict_another_on_the_same_slower_machine():
    def steps(overrides, change):
        config = load_config(overrides)
        plan = plan_for(config)
        rates = change(rates_for(config, plan.hardware, plan.placement.total_gpus))
        return totals(causes_by_step(plan, memory_of(plan, config), config, expected_lengths(config), rates))

    def slower(rates):
        halved = rates.faster_by({"flops": 0.4, "training_flops": 0.3, "decoding_flops": 0.4, "memory": 0.6})
        return replace(halved, step_s=0.3)

    config = load_config([LLAMA])
    factors = fit_factors(plan_for(config), config, expected_lengths(config), steps([LLAMA], slower))
    other = ["+experiment=gsm8k", "cluster.gpu=h100"]
    actual, fitted = steps(other, slower), steps(other, lambda rates: rates.faster_by(factors))
    assert sum(fitted.values()) == pytest.approx(sum(actual.values()), rel=0.15)
    assert sum(steps(other, lambda rates: rates).values()) < 0.6 * sum(actual.values())
