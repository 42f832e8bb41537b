"""Calibrates on one run, and predicts the others before they run: `python -m benchmarks.predictions [FOLDER]`.

The runs stay in FOLDER, if one is given, and those that are there already are not run again.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.compare import WARM_UP, watch
from flows.store.directory import RunDirectory

TARGET = 0.25
COMMON = [
    *("+experiment=bench_ppo", "workflow=grpo", "models.reward.function=length", "models.reward.num_cpu=1"),
    *("runtime.num_episode=4", "runtime.sample_per_episode=16", "report.tensorboard=false"),
]
CALIBRATION = "distilgpt2, 16 samples of 24 tokens"
RUNS = {
    CALIBRATION: [],
    "another model: SmolLM2-135M": ["models.policy.path=HuggingFaceTB/SmolLM2-135M-Instruct"],
    "another batch size: 48": ["runtime.sample_per_episode=48"],
    "another length: 96 tokens": ["sampling.max_new_tokens=96"],
    "another placement: 2 slots": ["runtime.colocation=[[policy,reference],[ppo_policy]]"],
    "another placement: 2 ranks": [
        *(f"models.{name}.num_gpu=2" for name in ("policy", "reference", "ppo_policy")),
        "runtime.sample_per_episode=32",
    ],
}


def measured(directory: RunDirectory, settings: list[str]) -> float:
    if not directory.metadata().finished:
        watch([sys.executable, "-m", "flows.train", *COMMON, *settings, f"runtime.output_dir={directory.path}"])
    return float(median(row["seconds"] for row in directory.metrics.read()[WARM_UP:]))


def predicted(settings: list[str]) -> float:
    text, _ = watch([sys.executable, "-m", "flows.plan", *COMMON, *settings, "plan.format=json"])
    return float(json.JSONDecoder().raw_decode(text, text.index("{\n"))[0]["seconds_per_episode"])


def main(folder: Path) -> None:
    directories = {name: RunDirectory(folder / str(number)) for number, name in enumerate(RUNS)}
    calibrated = f"plan.calibrate_from={directories[CALIBRATION].path}"
    seconds = {CALIBRATION: measured(directories[CALIBRATION], [])}
    predictions = {name: predicted([*settings, calibrated]) for name, settings in RUNS.items()}
    for name, settings in RUNS.items():
        seconds[name] = measured(directories[name], settings)
        error = predictions[name] / seconds[name] - 1
        print(
            f"{name:<40} predicted {predictions[name]:5.2f} s, measured {seconds[name]:5.2f} s: {error:+.0%}",
            flush=True,
        )
    worst = max(abs(predictions[name] / seconds[name] - 1) for name in RUNS)
    is_in_order = sorted(RUNS, key=predictions.__getitem__) == sorted(RUNS, key=seconds.__getitem__)
    print(f"largest error {worst:.0%} (target {TARGET:.0%}); {'in' if is_in_order else 'NOT in'} the measured order")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
