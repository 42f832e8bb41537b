"""Rollouts of several turns: `python -m benchmarks.agents [waiting] [calculator]`."""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

from benchmarks.compare import watch
from flows.store.directory import RunDirectory
from flows.store.samples import read_samples

ROLLOUTS, TURNS = 64, 3


class Sleeper:
    """Each turn is followed by a call that sleeps, whatever the random model says."""

    def reset(self, seed: int) -> tuple[str, dict[str, str]]:
        return "Go on.", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, str]]:
        time.sleep(float(os.environ["SLEEP_S"]))
        return "Go on.", len(action), False, False, {}


def train(folder: Path, *settings: str) -> RunDirectory:
    watch([sys.executable, "-m", "flows.train", f"runtime.output_dir={folder}", *settings])
    return RunDirectory(folder)


def waiting(folder: Path) -> None:
    settings = [
        *("+experiment=tiny", "workflow=grpo", "rollout.environment=benchmarks.agents:Sleeper", "algorithm.kl_coef=0"),
        *(f"rollout.max_turns={TURNS}", "rollout.max_turn_tokens=16", "sampling.max_new_tokens=160"),
        *(f"runtime.sample_per_episode={ROLLOUTS}", "runtime.num_episode=4", "runtime.eval_episode_interval=0"),
    ]
    seconds = []
    for sleep_s in (0, 1):
        with patch.dict(os.environ, SLEEP_S=str(sleep_s)):
            run = train(folder / str(sleep_s), *settings)
        steps = [step for step in run.steps.read() if step["stage"] == "generation"]
        seconds.append(median(step["end"] - step["start"] for step in steps[1:]))
        last = run.metrics.read()[-1]
        print(f"{sleep_s} s a call: {ROLLOUTS} rollouts take {seconds[-1]:.2f} s;", end=" ")
        print(f"each has {last['turns']:g} turns, and {last['tool_seconds']:.2f} s in calls", flush=True)
    print(f"longer by {seconds[1] - seconds[0]:.2f} s (target 5)")


def calculator(folder: Path) -> None:
    began = time.monotonic()
    taught = train(folder / "sft", "+experiment=calculator_sft")
    print(f"SFT: {(time.monotonic() - began) / 60:.1f} min", flush=True)
    settings = ["+experiment=calculator", f"models.policy.path={taught.export}", "report.samples_per_episode=1000"]
    run = train(folder / "grpo", *settings)
    print(f"with GRPO: {(time.monotonic() - began) / 60:.1f} min (target 30)")
    for name, episode in (("after SFT", 0), ("after GRPO", run.metrics.read()[-1]["episode"])):
        samples = read_samples(run.path, "eval", episode)
        called = [any(message["role"] == "tool" for message in sample["rollout_messages"]) for sample in samples]
        right = mean(has_called and sample["score"] == 1 for has_called, sample in zip(called, samples, strict=True))
        print(
            f"{name}: of {len(samples)} held-out samples, {mean(called):.1%} call, and {right:.1%} call and are right"
        )


if __name__ == "__main__":
    parts = {"waiting": waiting, "calculator": calculator}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
