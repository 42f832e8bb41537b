"""The planner recomputes the fewest layers that fit, unless the settings say how many."""

import pytest

from conf.errors import Refusal
from conf.load import load_config
from flows.launch.checks import check_effects, check_run
from flows.plan.estimates.timing import with_timing
from flows.plan.hardware import plan_for
from flows.plan.render import as_text

LORA, KEY = "+experiment=lora_24gb", "models.ppo_policy"
LAYERS = 28


def plan_of(*overrides):
    return plan_for(load_config([LORA, *overrides]))


def layers_of(plan):
    return plan.estimate.models["ppo_policy"]["recomputed_layers"]


def keeps_its_headroom(plan):
    return plan.estimate.peaks["train"]["policy_update"].total <= plan.hardware.slot_bytes * 0.9


@pytest.mark.parametrize("offload", ["auto", "never"])
def test_one_layer_fewer_than_the_planner_chose_does_not_fit(offload):
    settings = ["cluster.gpu_memory_gb=27", "plan.headroom=0.1", f"runtime.offload={offload}"]
    plan = plan_of(*settings)
    assert 0 < layers_of(plan) < LAYERS
    assert plan.models["ppo_policy"].spec.recomputed_layers(LAYERS) == layers_of(plan), "the engine is not told"
    assert f"recomputes {layers_of(plan)} of {LAYERS} layers" in as_text(plan)
    assert keeps_its_headroom(plan)
    assert not keeps_its_headroom(plan_of(*settings, f"{KEY}.recomputed_layers={layers_of(plan) - 1}"))


@pytest.mark.parametrize(
    ("overrides", "layers"),
    [
        (["cluster.gpu_memory_gb=79"], 0),
        (["cluster.gpu_memory_gb=null"], LAYERS),
        (["cluster.device=cpu"], 0),
        (["cluster.gpu_memory_gb=79", f"{KEY}.gradient_checkpointing=true"], LAYERS),
        ([f"{KEY}.gradient_checkpointing=false"], 0),
        ([f"{KEY}.recomputed_layers=3"], 3),
    ],
)
def test_what_is_recomputed(overrides, layers):
    assert layers_of(plan_of(*overrides)) == layers


def test_all_layers_are_recomputed_where_the_offloads_for_fewer_would_overfill_the_host():
    def host_gib(*overrides):
        return sum(plan_for(load_config(["+experiment=llama8b", *overrides])).estimate.host[0].values()) / 2**30

    fewest, every = (
        host_gib(),
        host_gib(*(f"models.ppo_{name}.gradient_checkpointing=true" for name in ("policy", "value"))),
    )
    assert every < 0.9 * fewest
    plan = plan_for(load_config(["+experiment=llama8b", f"cluster.host_memory_gb={fewest}"]))
    assert (plan.fits, layers_of(plan)) == (True, 32)


def test_each_recomputed_layer_is_predicted_to_take_time():
    def update_seconds(layers):
        config = load_config([LORA, f"{KEY}.recomputed_layers={layers}"])
        return with_timing(plan_for(config), config).timing.seconds("policy_update")

    assert update_seconds(0) < update_seconds(10) < update_seconds(LAYERS)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{KEY}.recomputed_layers=29"], "has 28 layers"),
        ([f"{KEY}.recomputed_layers=2", f"{KEY}.gradient_checkpointing=false"], "does not combine"),
        ([f"{KEY}.recomputed_layers=2", f"{KEY}.gradient_checkpointing=true"], "does not combine"),
        (["models.policy.recomputed_layers=2"], "would do nothing"),
        (["models.reference.recomputed_layers=2"], "is not trained"),
    ],
)
def test_a_number_that_cannot_have_its_effect_is_refused(overrides, message):
    def launch():
        config = load_config([LORA, *overrides])
        plan = plan_for(config)
        check_run(config, plan, weights="skip")
        check_effects(config, plan)

    with pytest.raises(Refusal, match=message):
        launch()
