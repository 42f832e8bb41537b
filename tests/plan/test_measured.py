"""The memory model against real tensors and real processes."""

import json
import subprocess
import sys

import pytest

from tests.engines.conftest import alone  # noqa: F401
from tests.support.allocations import most_allocated
from tests.support.in_process import run, tiny
from tests.support.processes import ROOT

ONE_EPISODE = ["runtime.num_episode=1", "runtime.eval_episode_interval=0", "runtime.offload=never"]


def estimated_and_measured(start):
    """For each model and each kind of tensor, from just before the export."""
    pairs = {}

    def measure(schedule, step):
        if schedule.name == "export":
            for name, placed in schedule.resources.plan.models.items():
                measured = schedule.resources.workers.workers[placed.worker_group].engines[name].measured_bytes()
                for kind in set(measured) - {"kv_cache"}:
                    pairs[f"{name} {kind}"] = schedule.resources.plan.estimate.models[name].get(kind, 0), measured[kind]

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


@pytest.mark.parametrize(
    ("shape", "length", "settings"),
    [
        *(({"vocab_size": 8000}, 64, {"dtype": dtype, "fast_paths": False}) for dtype in ("fp32", "bf16")),
        *(
            ({"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}, 2, settings)
            for settings in ({"dtype": "bf16", "zero_stage": 1}, {"dtype": "bf16"}, {"zero_stage": 1})
        ),
    ],
    ids=str,
)
@pytest.mark.usefixtures("alone")
def test_an_updates_working_memory_is_what_torch_allocates(tmp_path, shape, length, settings):
    """First where whole logits are most of it, then where the copies of the gradients are."""
    import numpy as np

    from flows.plan.hardware import plan_for
    from tests.engines.support import batch_of, loss_for, make, save_model

    settings, path = dict(settings), save_model(tmp_path, **shape)
    runtime = {"fast_paths": settings.pop("fast_paths", True), "bucket_mb": 0.1, "train_micro_batch_size": 4}
    config = tiny(
        tmp_path / "run",
        *("workflow=sft", f"models.policy.path={path}", f"data.max_prompt_tokens={length}"),
        f"sampling.max_new_tokens={length}",
        *(f"models.policy.{name}={value}" for name, value in settings.items()),
        *(f"runtime.{name}={value}" for name, value in runtime.items()),
    )
    config.data.max_tokens = None  # under a limit on whole rows, the plan has room for one that is all response
    held = plan_for(config).estimate.peaks["train"]["policy_update"].held
    estimated = sum(held[name] for name in ("activations", "logits", "gradients", "buffers"))
    trainer = make("trainer", path, runtime=runtime, **settings)
    batch = batch_of(*np.random.default_rng(0).integers(4, 260, (2, 8, length)))
    measured = most_allocated(lambda: trainer.step(batch, loss_for(batch)))
    assert estimated == pytest.approx(measured, rel=0.2)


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
