"""`compile_plan` verifies every schedule. These tests run them in random orders, and try the verifier."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conf.load import load_config
from conf.schema import Config, ModelConfig
from conf.schema.workflow import StageConfig
from flows.plan.compiler.compile import compile_plan
from flows.plan.compiler.verify import UnsoundPlan, verify
from flows.plan.estimates.footprint import GIB
from flows.plan.estimates.memory import Memory
from flows.plan.estimates.shapes import find_shapes
from flows.plan.hardware import plan_for
from flows.plan.types import Hardware
from stages import stage

LLAMA = "meta-llama/Meta-Llama-3-8B"


@stage(writes=["out"], needs="logprobs")
def read(batch, context): ...


@stage(writes=["out"], needs="sampling")
def sample(batch, context): ...


@stage(writes=["out"])
def combine(batch, context): ...


@stage(needs="logprobs", trains=True)
def update(batch, context): ...


@st.composite
def random_configs(draw):
    config, columns = Config(), []
    trainers = [f"trainer{index}" for index in range(draw(st.integers(0, 2)))]

    def add(name, op, has_model=True):
        reads = draw(st.lists(st.sampled_from(columns), max_size=2, unique=True)) if columns else []
        rename = {} if op == "update" else {"out": name}
        config.workflow.stages[name] = StageConfig(f"{__name__}:{op}", name if has_model else None, rename, reads)
        columns.extend(rename.values())
        if has_model:
            width = draw(st.sampled_from([1, 1, 2]))
            config.models[name] = ModelConfig(
                path=LLAMA,
                num_gpu=width * draw(st.integers(1, 4)),
                tensor_model_parallel_size=width,
                zero_stage=draw(st.sampled_from([0, 3])),
                engine=draw(st.sampled_from(["torch", "sglang"])),
                sync_frequency=draw(st.sampled_from([1, 1, 2])),
            )

    for index in range(draw(st.integers(1, 5))):
        op = draw(st.sampled_from(["read", "sample", "combine"])) if index else "sample"
        add(f"stage{index}", op, has_model=op != "combine")
        if op != "combine" and trainers and draw(st.booleans()):
            config.workflow.sync[f"stage{index}"] = draw(st.sampled_from(trainers))
    for name in trainers:
        add(name, "update")
    group_of = {name: draw(st.integers(0, 2)) for name in config.models}
    config.runtime.colocation = [[name for name in group_of if group_of[name] == group] for group in range(2)]
    config.runtime.offload = draw(st.sampled_from(["auto", "auto", "always", "never"]))
    config.runtime.sample_per_episode = draw(st.sampled_from([8, 2048]))
    return config, Hardware("cuda", None, draw(st.sampled_from([None, 80 * GIB, 200 * GIB, 400 * GIB])))


def memory_of(plan, config):
    shapes = find_shapes(placed.spec for placed in plan.models.values())
    return Memory(plan.placement, shapes, config, plan.hardware)


def run_in_random_order(plan, phase, memory, rng):
    """Starts and ends steps at random, as their edges allow, and gives the most that any slot held."""
    resident = set() if phase == "start" else set(plan.at_rest)
    waiting, running, done, peak = list(plan.phases[phase]), [], set(), 0.0

    def places(step):
        return {
            slot for name in (step.model, getattr(step, "source", None)) if name for slot in plan.models[name].places
        }

    def trains(step):
        return step.kind == "run" and plan.graphs[phase][step.stage].stage.trains

    while waiting or running:
        ready = [step for step in waiting if set(step.after) - set(step.streams) <= done]
        ending = [step for step in running if set(step.streams) <= done]
        step = rng.choice(ready + ending)
        if step in running:
            running.remove(step)
            done.add(step.id)
            resident -= {(step.model, part) for part in (step.parts if step.kind == "offload" else ())}
        else:
            waiting.remove(step)
            running.append(step)
            created = plan.models[step.model].spec.parts if step.kind == "load" else ()
            resident |= {(step.model, part) for part in (step.parts if step.kind == "onload" else created)}
        computing = [step for step in running if step.model and step.kind not in ("onload", "offload")]
        assert sum(len(places(step)) for step in computing) == len(set().union(*map(places, computing)))
        for step in computing:
            assert plan.placement.needs(step.model, "weights", *["optimizer"] * trains(step)) <= resident
            extra = sum(memory.transient(step).values())
            peak = max(peak, *(memory.level(slot, resident) + extra for slot in places(step)))
    assert resident == plan.at_rest
    return peak


@settings(max_examples=150)
@given(random_configs())
def test_random_graphs_and_placements_get_sound_plans(case):
    """Rules out a slot past the pool's end, an order that overfills one, and a part that waits for a later one."""
    config, hardware = case
    plan = compile_plan(config, hardware)
    groups = [[config.models[name].num_gpu for name in group] for group in config.runtime.colocation if group]
    alone = [
        model.num_gpu for name, model in config.models.items() if not any(name in g for g in config.runtime.colocation)
    ]
    assert plan.placement.total_gpus == sum(map(max, groups)) + sum(alone)
    for placed in plan.models.values():
        assert len(placed.slots) == placed.spec.settings.num_gpu
        assert placed.slots[-1] < plan.placement.pools[placed.pool].size
        assert placed.slots[0] % placed.spec.tp_size == 0
    in_parts = [step for part in plan.parts for step in part]
    assert sorted(in_parts, key=plan.phases["train"].index) == list(plan.phases["train"])
    assert all(set(step.after) <= {one.id for one in in_parts[:index]} for index, step in enumerate(in_parts))
    memory = memory_of(plan, config)
    for phase, peaks in plan.estimate.peaks.items():
        planned = max((peak.total for peak in peaks.values()), default=0)
        assert run_in_random_order(plan, phase, memory, random.Random(0)) <= planned + 1
    if config.runtime.offload == "auto" and plan.fits is False:
        config.runtime.offload = "always"
        assert compile_plan(config, hardware).fits is False, "auto failed to evict what always does"


def steps_of(*overrides, experiment="tiny"):
    return plan_for(load_config([f"+experiment={experiment}", *overrides])).phases["train"]


def ancestors(steps, name):
    step = next(step for step in steps if step.id == name)
    return set(step.after).union(*(ancestors(steps, earlier) for earlier in step.after))


def test_steps_on_disjoint_slots_do_not_wait_for_each_other():
    steps = steps_of("runtime.colocation=[]", "runtime.offload=auto")
    assert ancestors(steps, "reward") == ancestors(steps, "reference") == ancestors(steps, "value") == {"generation"}
    assert "policy_update" not in ancestors(steps, "value_update")


@pytest.mark.parametrize(
    ("overrides", "rollout", "learn", "sync"),
    [
        ([], "generation reference reward", "value advantage policy_update sync.policy value_update", "sync.value"),
        (
            ["runtime.colocation=[]"],  # the critic has slots of its own, so it need not wait
            "generation reference reward value",
            "advantage policy_update value_update",
            "sync.policy sync.value",
        ),
        (["workflow=grpo"], "generation reference reward advantage", "policy_update", "sync.policy"),
        (["workflow=sft"], "", "policy_update", ""),
    ],
)
def test_an_episode_divides_into_rollout_learn_and_sync(overrides, rollout, learn, sync):
    parts = plan_for(load_config(["+experiment=tiny", "runtime.offload=never", *overrides])).parts
    assert [" ".join(step.id for step in part) for part in parts] == [rollout, learn, sync]


def test_auto_moves_nothing_that_fits_and_more_as_memory_shrinks():
    def moved(gigabytes):
        recomputing = (f"models.ppo_{name}.gradient_checkpointing=true" for name in ("policy", "value"))
        settings = ["+experiment=llama8b", "models.policy.engine=torch", *recomputing]
        plan = plan_for(load_config([*settings, f"cluster.gpu_memory_gb={gigabytes}"]))
        assert plan.fits
        return sum(
            plan.estimate.peaks["train"][step.id].moved for step in plan.phases["train"] if step.kind == "offload"
        )

    assert moved(400) == 0 < moved(70) < moved(45)


def test_auto_overlaps_a_transfer_with_work_where_the_peak_allows():
    steps = steps_of(experiment="llama70b")
    runs, moves = ([step.id for step in steps if step.kind in kinds] for kinds in (["run"], ["onload", "offload"]))
    assert any(
        run not in ancestors(steps, move) and move not in ancestors(steps, run) for run in runs for move in moves
    )


def test_chunks_stream_only_between_pools():
    large = ["runtime.sample_per_episode=512", "runtime.offload=never"]
    streams = {step.id: step.streams for step in steps_of(*large, "runtime.colocation=[]") if step.streams}
    assert streams == dict.fromkeys(["reference", "reward", "value"], ("generation",))
    assert not any(step.streams for step in steps_of(*large))


def without(steps, name):
    """The schedule with a step cut out, and its edges handed on."""
    gone = next(step for step in steps if step.id == name)
    rest = (step for step in steps if step is not gone)
    return tuple(
        replace(s, after=(*(a for a in s.after if a != name), *(gone.after if name in s.after else ()))) for s in rest
    )


def test_the_verifier_misses_no_dropped_step_and_no_dropped_wait():
    config = load_config(["+experiment=tiny", "models.policy.engine=sglang"])
    plan = plan_for(config)
    steps = plan.phases["train"]
    mutants = [without(steps, step.id) for step in steps]
    mutants += [tuple(replace(s, after=()) if s is step else s for s in steps) for step in steps if step.after]
    for mutant in mutants:
        with pytest.raises(UnsoundPlan):
            verify(mutant, plan.graphs["train"], memory_of(plan, config), plan.at_rest, plan.at_rest)
