"""What an episode of a real size costs the driver: `python -m benchmarks.driver [SAMPLES ...]`.

Prefect, Ray, the journal and GAE are the real ones. The stages on models compute nothing.
"""

import subprocess
import sys
import tempfile
import time
from itertools import pairwise, product
from pathlib import Path
from statistics import median

import psutil

from benchmarks.compare import GB, ROOT
from benchmarks.trivial_stages import TOKENS
from flows.store.directory import RunDirectory

EPISODES = 3
OPS = {
    "generation": "generate",
    "reference": "logprobs",
    "old_logprobs": "logprobs",  # only with rounds
    "reward": "score",
    "value": "values",
    "policy_update": "policy_update",
    "value_update": "value_update",
}
SETTINGS = [
    *("+experiment=tiny", "runtime.offload=never", "runtime.eval_episode_interval=0"),
    *(f"runtime.num_episode={EPISODES}", "runtime.train_global_batch_size=64"),
    *(f"workflow.stages.{name}.op=benchmarks/trivial_stages.py:{op}" for name, op in OPS.items()),
]
WAYS = {
    "without rounds": [],
    # The next episode's batch is made, stored and checkpointed while this one's is held.
    "running ahead": [
        "runtime.max_staleness=1",
        "runtime.colocation=[[policy,reward],[reference,value,ppo_policy,ppo_value]]",
    ],
    # A round that gives all its groups, none of which is cut.
    "dynamic sampling": ["runtime.refill=true", "algorithm.drop_truncated=true"],
}


def most_resident(process: psutil.Process) -> int:
    """The kernel's own record of the peak, which no sampling can miss."""
    (line,) = (line for line in Path(f"/proc/{process.pid}/status").read_text().splitlines() if "VmHWM" in line)
    return int(line.split()[1]) * 1024


def measure(samples: int, way: list[str]) -> tuple[float, int]:
    """The driver's CPU seconds for an episode after the first, and its peak memory."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        settings = [*SETTINGS, *way, f"runtime.sample_per_episode={samples}", f"runtime.output_dir={folder}"]
        driver = psutil.Popen(
            [sys.executable, "-m", "flows.ppo", *settings], stdout=output, stderr=subprocess.STDOUT, cwd=ROOT
        )
        metrics, ends, peak = RunDirectory(folder).metrics, list[float](), 0
        while len(ends) < EPISODES and driver.poll() is None:
            if len(metrics.read()) > len(ends):
                ends.append(sum(driver.cpu_times()[:2]))
                peak = most_resident(driver)
            time.sleep(0.02)
        if driver.wait():
            output.seek(0)
            sys.exit(output.read()[-4000:])
    return median(end - start for start, end in pairwise(ends)), peak


def main() -> None:
    print(f"the driver, with samples of {TOKENS} tokens (target at 8192: 10 CPU-s and 2 GB)")
    for samples, (name, way) in product(map(int, sys.argv[1:] or (832, 8192)), WAYS.items()):
        seconds, peak = measure(samples, way)
        print(
            f"  {samples:5} samples, {name + ':':17} {seconds:5.2f} CPU-s an episode, peak {peak / GB:.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
