"""`make bench`: Rota and TRL do the same work in turn. One part alone: `python -m benchmarks.compare PART`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any

import psutil

from flows.cluster.connect import ALLOCATOR, WITHOUT_BLOCK_CACHES
from flows.report.time_views import TimeSpent
from flows.store.directory import RunDirectory

ROOT = Path(__file__).parents[1]
WARM_UP = 1  # episodes that are not counted
EPISODES = 3
PAIRS = 3
GRPO_RIVALS = [("1.12.0", 8), ("1.12.0", 16), ("1.20.0", 16)]
TOOL_USER = ROOT / "outputs" / "bench_tool_user"  # the run of `calculator_sft` that the calculator starts from
WORK = {
    "response_length": "{:.1f} tokens a response",
    "reward_mean": "reward {:.2f}",
    "uniform_group_fraction": "{:.0%} of the groups tied",
}
GB = 1e9


@dataclass(frozen=True)
class Workload:
    experiment: str
    target: float | None  # the ratio to reach
    rivals: list[tuple[str, int]]  # TRL's releases and micro-batch sizes, of which the fastest counts
    overrides: tuple[str, ...] = ()


WORKLOADS = {
    "bench_ppo": Workload("bench_ppo", None, [("1.12.0", 16)]),
    "bench_grpo": Workload("bench_grpo", None, GRPO_RIVALS),
    "no_kl": Workload("bench_grpo", 5, GRPO_RIVALS, ("algorithm.kl_coef=0",)),
    "images": Workload("circles", 5, GRPO_RIVALS, ("runtime.sample_per_episode=16", "runtime.eval_data_path=null")),
    "tool": Workload(
        "calculator",
        5,
        GRPO_RIVALS,
        (f"models.policy.path={RunDirectory(TOOL_USER).export}", "runtime.eval_data_path=null"),
    ),
}


@dataclass(frozen=True)
class Result:
    name: str
    episodes: list[dict[str, Any]]
    peak_bytes: int

    @property
    def seconds(self) -> float:
        return float(median(episode["seconds"] for episode in self.episodes[WARM_UP:]))

    def __str__(self) -> str:
        counted = self.episodes[WARM_UP:]
        spread = f"{min(e['seconds'] for e in counted):.2f} to {max(e['seconds'] for e in counted):.2f}"
        work = f"{counted[0]['policy_steps']} steps"
        for name, words in WORK.items():
            if values := [episode[name] for episode in counted if episode.get(name) is not None]:
                work += ", " + words.format(mean(values))
        return (
            f"  {self.name:<18} {self.seconds:6.2f} s an episode ({spread}), peak {self.peak_bytes / GB:.2f} GB; {work}"
        )


def watch(command: list[Any], variables: dict[str, str] | None = None) -> tuple[str, int]:
    """Its output, and the peak of its processes' proportional set sizes together, which counts a shared page once."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT, env=os.environ | (variables or {}))
        peak = most_resident = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                tree = [root := psutil.Process(process.pid), *root.children(recursive=True)]
                # The exact figure walks every page, which would slow what is being timed. Only a new high needs it.
                if (resident := sum(member.memory_info().rss for member in tree)) > most_resident:
                    most_resident = resident
                    peak = max(peak, sum(member.memory_full_info().pss for member in tree))
            time.sleep(0.5)
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(f"{command} failed:\n{text[-4000:]}")
    return text, peak


def run_rota(experiment: str, folder: str, *overrides: str) -> tuple[Result, list[dict[str, Any]]]:
    directory = RunDirectory(tempfile.mkdtemp(dir=folder))
    command = [sys.executable, "-m", "flows.train", f"+experiment={experiment}", f"runtime.output_dir={directory.path}"]
    _, peak = watch([*command, *overrides])
    return Result("Rota", directory.metrics.read(), peak), directory.steps.read()


def teach_the_tool() -> None:
    """Run `calculator_sft`, unless its export is there from an earlier time."""
    if not RunDirectory(TOOL_USER).export.exists():
        watch([sys.executable, "-m", "flows.train", "+experiment=calculator_sft", f"runtime.output_dir={TOOL_USER}"])


def run_trl(experiment: str, version: str, micro_batch: int, *overrides: str) -> Result:
    python = ROOT / f".venv-trl-{version}" / "bin" / "python"
    command = [python, "-m", "benchmarks.trl_run", str(micro_batch), f"+experiment={experiment}", *overrides]
    text, peak = watch(command, ALLOCATOR | {"GLIBC_TUNABLES": ALLOCATOR["GLIBC_TUNABLES"] + WITHOUT_BLOCK_CACHES})
    episodes = [json.loads(line) for line in text.splitlines() if line.startswith('{"seconds"')]
    return Result(f"TRL {version}, by {micro_batch}", episodes, peak)


def overhead(rota: Result, steps: list[dict[str, Any]]) -> float:
    """The share of an episode in which no stage was computing in a worker: Prefect, Ray, journal, sync, advantages."""
    shares = []
    for episode in rota.episodes[WARM_UP:]:
        runs = [
            step for step in steps if step["episode"] == episode["episode"] and step["kind"] == "run" and step["ranks"]
        ]
        busy, covered = 0.0, 0.0
        for step in sorted(runs, key=lambda step: step["start"]):  # stages on other pools overlap
            end = step["start"] + max(rank["seconds"] for rank in step["ranks"])
            busy, covered = busy + max(end - max(step["start"], covered), 0), max(covered, end)
        shares.append(1 - busy / episode["seconds"])
    return float(median(shares))


def compare(name: str, folder: str, pairs: int, with_trl: bool) -> None:
    """The two alternate, so that a machine whose speed drifts favours neither. The first pair picks TRL's set-up."""
    workload = WORKLOADS[name]
    experiment, rivals = workload.experiment, workload.rivals
    settings = [f"runtime.num_episode={EPISODES}", *workload.overrides]
    if experiment == "calculator":
        teach_the_tool()
    ratios, extra_bytes = [], []
    print(name)
    for _ in range(pairs):
        rota, steps = run_rota(experiment, folder, *settings)
        print(rota, flush=True)
        if with_trl:
            results = {rival: run_trl(experiment, *rival, *settings) for rival in rivals}
            print(*results.values(), sep="\n", flush=True)
            fastest, trl = min(results.items(), key=lambda item: item[1].seconds)
            rivals = [fastest]
            ratios.append(trl.seconds / rota.seconds)
            extra_bytes.append(rota.peak_bytes - trl.peak_bytes)
    if with_trl:
        target = f" (target {workload.target})" if workload.target else ""
        print(f"  ratio: {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}{target}")
        print(f"  memory beyond TRL's: {median(extra_bytes) / GB:+.2f} GB (target +0.5)")
    print(f"  outside the stages: {overhead(rota, steps):.1%} (target 3%)")
    counted = [step for step in steps if step["episode"] > WARM_UP and step["schedule"] == "train"]
    for row in TimeSpent().add(counted).rows():
        print(f"    {row['step']:<14} {row['seconds an episode']:>7} s  {row['share']:>6}")


def main() -> None:
    parts = list(WORKLOADS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"of: {', '.join(parts)}")
    parser.add_argument("--pairs", type=int, default=PAIRS)
    parser.add_argument("--rota-only", action="store_true")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            compare(part, folder, arguments.pairs, not arguments.rota_only)


if __name__ == "__main__":
    main()
