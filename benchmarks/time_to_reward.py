"""How long Rota and TRL train until `calculator` reaches one held-out reward: `python -m benchmarks.time_to_reward`.

Both start from one export of `calculator_sft`, evaluate after each episode, and stop at the goal.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import mean, median
from typing import Any
from unittest.mock import patch

import leather

from benchmarks.compare import ROOT, TOOL_USER, run_trl, teach_the_tool
from flows.store.directory import RunDirectory

GOAL = 0.7
MOST_EPISODES = 10
RIVAL = ("1.12.0", 16)  # the fastest in `python -m benchmarks.compare tool`
SETTINGS = [
    f"models.policy.path={RunDirectory(TOOL_USER).export}",
    f"runtime.num_episode={MOST_EPISODES}",
    *("runtime.eval_episode_interval=1", "data.eval_limit=16"),
]
COLOURS = {"Rota": "#1f77b4", "TRL": "#d95f02"}


@dataclass(frozen=True)
class Curve:
    start_s: float  # from the start of Python until the first evaluation begins
    episodes: list[dict[str, Any]]  # the first is the evaluation before training. `seconds` leaves out evaluations

    @property
    def points(self) -> list[tuple[float, float]]:
        seconds = accumulate(episode["seconds"] for episode in self.episodes)
        return list(zip(seconds, (episode["eval_reward_mean"] for episode in self.episodes), strict=True))

    @property
    def reached(self) -> tuple[float, float]:
        """Return the episodes and the seconds that the goal took, or infinity."""
        passed = ((number, seconds) for number, (seconds, reward) in enumerate(self.points) if reward >= GOAL)
        return next(passed, (math.inf, math.inf))

    def __str__(self) -> str:
        rewards = " ".join(f"{reward:.2f}" for _, reward in self.points)
        tied = mean(episode["uniform_group_fraction"] for episode in self.episodes[1:])
        episodes, seconds = self.reached
        return f"{episodes} episodes, {seconds:.0f} s after a start of {self.start_s:.0f} s; {tied:.0%} tied; {rewards}"


def rota_curve(seed: int) -> Curve:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        directory, began = RunDirectory(folder), time.time()
        command = [sys.executable, "-m", "flows.train", "+experiment=calculator", f"runtime.output_dir={folder}"]
        run = subprocess.Popen([*command, *SETTINGS, f"runtime.seed={seed}"], stdout=output, stderr=output, cwd=ROOT)
        while run.poll() is None and not any(row["eval_reward_mean"] >= GOAL for row in directory.metrics.read()):
            time.sleep(1)
        if run.poll():
            output.seek(0)
            sys.exit(output.read()[-4000:])
        run.send_signal(signal.SIGTERM)
        run.wait()
        evaluating = [step for step in directory.steps.read() if step["schedule"] == "eval"]
        episodes = [{"seconds": 0.0, **(directory.metadata().baseline or {})}]
        for row in directory.metrics.read():
            steps = [step for step in evaluating if step["episode"] == row["episode"]]
            evaluation_s = max(step["end"] for step in steps) - min(step["start"] for step in steps)
            episodes.append(row | {"seconds": row["seconds"] - evaluation_s})
        return Curve(evaluating[0]["start"] - began, episodes)


def trl_curve(seed: int) -> Curve:
    began = time.time()
    with patch.dict(os.environ, GOAL_REWARD=str(GOAL)):
        episodes = run_trl("calculator", *RIVAL, *SETTINGS, f"runtime.seed={seed}").episodes
    return Curve(episodes[0]["ready_at"] - began, episodes)


def draw(curves: dict[str, list[Curve]], file: Path) -> None:
    leather.theme.background_color = "#ffffff"
    chart = leather.Chart("The calculator's held-out reward, with a line for each seed")
    for name, of_seeds in curves.items():
        for seed, curve in enumerate(of_seeds):
            chart.add_line(curve.points, name=f"{name} {seed}", stroke_color=COLOURS[name])
    chart.add_y_scale(0, 1)
    chart.add_x_axis(name="seconds of training")
    chart.to_svg(str(file), 640, 360)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--chart", type=Path, default=ROOT / "outputs" / "time-to-reward.svg")
    arguments = parser.parse_args()
    teach_the_tool()
    curves: dict[str, list[Curve]] = {"Rota": [], "TRL": []}
    for seed in range(arguments.seeds):
        for name, measure in (("Rota", rota_curve), ("TRL", trl_curve)):
            curves[name].append(measure(seed))
            print(f"seed {seed}, {name}: {curves[name][-1]}", flush=True)
    draw(curves, arguments.chart)
    episodes = {name: median(curve.reached[0] for curve in of_seeds) for name, of_seeds in curves.items()}
    print(f"median episodes to a reward of {GOAL}: {json.dumps(episodes)} (target: no more than TRL)")
    ours, theirs = (median(curve.reached[1] for curve in of_seeds) for of_seeds in curves.values())
    print(f"median training time: {ours:.0f} s and {theirs:.0f} s, {theirs / ours:.2f} times as fast (target 4)")
    ours, theirs = (median(curve.start_s + curve.reached[1] for curve in of_seeds) for of_seeds in curves.values())
    print(f"with the start: {ours:.0f} s and {theirs:.0f} s, {theirs / ours:.2f} times as fast")
    print(f"The curves are in {arguments.chart}.")


if __name__ == "__main__":
    main()
