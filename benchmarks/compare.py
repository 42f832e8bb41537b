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
from statistics import median
from typing import Any

import psutil

from flows.cluster.connect import ALLOCATOR
from flows.report.time_views import TimeSpent
from flows.store.directory import RunDirectory

ROOT = Path(__file__).parents[1]
WARM_UP = 1  # episodes that are not counted
EPISODES = 3
PAIRS = 3
# For each experiment: the ratio to reach, and the TRL releases and micro-batch sizes, of which the fastest counts.
WORKLOADS = {
    "bench_ppo": (1.25, [("1.12.0", 16)]),
    "bench_grpo": (4.5, [("1.12.0", 8), ("1.12.0", 16), ("1.20.0", 16)]),
}
GB = 1e9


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
        lengths = [episode["response_length"] for episode in counted if episode["response_length"]]
        work = f"{counted[0]['policy_steps']} steps" + (
            f", {sum(lengths) / len(lengths):.1f} tokens a response" if lengths else ""
        )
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


def run_trl(experiment: str, version: str, micro_batch: int) -> Result:
    python = ROOT / f".venv-trl-{version}" / "bin" / "python"
    settings = [f"+experiment={experiment}", f"runtime.num_episode={EPISODES}"]
    text, peak = watch([python, "-m", "benchmarks.trl_run", str(micro_batch), *settings], ALLOCATOR)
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


def compare(experiment: str, folder: str, pairs: int, with_trl: bool) -> None:
    """The two alternate, so that a machine whose speed drifts favours neither. The first pair picks TRL's set-up."""
    target, rivals = WORKLOADS[experiment]
    ratios, extra_bytes = [], []
    print(experiment)
    for _ in range(pairs):
        rota, steps = run_rota(experiment, folder, f"runtime.num_episode={EPISODES}")
        print(rota, flush=True)
        if with_trl:
            results = {rival: run_trl(experiment, *rival) for rival in rivals}
            print(*results.values(), sep="\n", flush=True)
            fastest, trl = min(results.items(), key=lambda item: item[1].seconds)
            rivals = [fastest]
            ratios.append(trl.seconds / rota.seconds)
            extra_bytes.append(rota.peak_bytes - trl.peak_bytes)
    if with_trl:
        print(f"  ratio: {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f} (target {target})")
        print(f"  memory beyond TRL's: {median(extra_bytes) / GB:+.2f} GB (target +0.5)")
    print(f"  outside the stages: {overhead(rota, steps):.1%} (target 3%)")
    counted = [step for step in steps if step["episode"] > WARM_UP and step["schedule"] == "train"]
    for row in TimeSpent().add(counted).rows():
        print(f"    {row['step']:<14} {row['seconds an episode']:>7} s  {row['share']:>6}")


def scaling(folder: str) -> None:
    """Ten times the samples."""
    for experiment in WORKLOADS:
        few, many = (
            run_rota(experiment, folder, f"runtime.sample_per_episode={samples}", "runtime.num_episode=2")[0]
            for samples in (32, 320)
        )
        print(f"{experiment} at 10 times the samples")
        print(f"  time per sample: {many.seconds / 10 / few.seconds - 1:+.1%} (target +10%)")
        print(f"  peak memory: {few.peak_bytes / GB:.2f} GB, then {many.peak_bytes / GB:.2f} GB", flush=True)


def start_up(folder: str) -> None:
    began = time.time()
    _, steps = run_rota("tiny", folder)
    first = min(step["start"] for step in steps if step["kind"] == "run")
    print(f"tiny\n  first stage after {first - began:.1f} s (target 35)")


def main() -> None:
    parts = [*WORKLOADS, "scaling", "start_up"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"of: {', '.join(parts)}")
    parser.add_argument("--pairs", type=int, default=PAIRS)
    parser.add_argument("--rota-only", action="store_true")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            if part in WORKLOADS:
                compare(part, folder, arguments.pairs, not arguments.rota_only)
            else:
                {"scaling": scaling, "start_up": start_up}[part](folder)


if __name__ == "__main__":
    main()
