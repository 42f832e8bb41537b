"""The memory model against real tensors and real processes."""

import json
import subprocess
import sys

import pytest

from flows.plan.memory import LOGIT_CHUNK, LOGITS_KEPT
from tests.support.in_process import run
from tests.support.processes import ROOT

ONE_EPISODE = ["runtime.num_episode=1", "runtime.eval_episode_interval=0", "runtime.offload=never"]


def estimated_and_measured(start):
    """For each model and each kind of tensor, from just before the export."""
    pairs = {}

    def measure(phase, step):
        if phase.name == "export":
            for name, placed in phase.run.plan.models.items():
                measured = phase.run.crew.workers[placed.team].engines[name].measured_bytes()
                for kind in set(measured) - {"kv_cache"}:
                    pairs[f"{name} {kind}"] = phase.run.plan.estimate.models[name].get(kind, 0), measured[kind]

    return start(measure), pairs


@pytest.mark.parametrize(
    "settings",
    [
        "{zero_stage:0}",
        "{zero_stage:1}",
        "{zero_stage:2}",
        "{zero_stage:3}",
        "{dtype:bf16}",
        "{dtype:bf16,zero_stage:3}",
        "{lora:{rank:8}}",
    ],
)
def test_estimates_are_the_tensors_sizes(tmp_path, settings):
    _, pairs = estimated_and_measured(
        lambda measure: run(tmp_path, *ONE_EPISODE, f"models.ppo_policy={settings}", before_step=measure)
    )
    assert {name: pair[0] for name, pair in pairs.items()} == pytest.approx(
        {name: pair[1] for name, pair in pairs.items()}, rel=0.02
    )


def test_the_planner_knows_the_engines_chunks():
    from stages.engines import logprobs

    assert (LOGIT_CHUNK, LOGITS_KEPT) == (logprobs.CHUNK, logprobs.KEPT)


@pytest.mark.long
@pytest.mark.parametrize("experiment", ["bench_ppo", "bench_grpo"])
def test_real_models_tensors_and_peaks(tmp_path, experiment):
    """distilgpt2 and SmolLM2-135M, each in a process of its own."""
    command = [
        sys.executable,
        "-m",
        __name__,
        f"+experiment={experiment}",
        f"runtime.output_dir={tmp_path}",
        *ONE_EPISODE,
    ]
    tensors, peaks = json.loads(
        subprocess.check_output(["env", "MALLOC_ARENA_MAX=1", *command], cwd=ROOT).splitlines()[-1]
    )
    print(tensors, peaks)
    assert all(estimate == pytest.approx(measured, rel=0.02) for estimate, measured in tensors.values()), tensors
    assert all(estimate == pytest.approx(measured, rel=0.2) for estimate, measured in peaks.values()), peaks


if __name__ == "__main__":
    from conf.load import load_config
    from tests.support.in_process import run_config

    directory, pairs = estimated_and_measured(lambda measure: run_config(load_config(sys.argv[1:]), measure))
    steps = [step for step in directory.steps.read() if step["kind"] == "run" and step["slots"]]
    print(json.dumps([pairs, {s["stage"]: [s["estimated_peak_bytes"], s["ranks"][0]["peak_bytes"]] for s in steps}]))
