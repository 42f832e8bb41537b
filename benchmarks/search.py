"""Time `python -m flows.plan plan.search=true` for each shipped experiment, and for some larger clusters.

Names on the command line choose among the searches. A plan with no search runs first, and stores the models' shapes.
"""

import json
import resource
import subprocess
import sys
import time
from typing import Any

from tabulate import tabulate

from conf.catalog import CONF_DIR

TARGET_S = 20
GRPO = ["workflow=grpo", "models.reward.function=math"]
# Where an experiment leaves the GPU to the machine that it runs on, these describe one.
ONE_GPU = ["cluster.gpus_per_node=1", "cluster.gpu_memory_gb=44.5", "cluster.host_memory_gb=128"]
SEARCHES = {
    file.stem: [f"+experiment={file.stem}", *(ONE_GPU if file.stem.startswith("gsm8k") else ())]
    for file in sorted((CONF_DIR / "experiment").glob("*.yaml"))
} | {
    "Qwen3-8B on 8": [*GRPO, "cluster=1x8", "models.policy.path=Qwen/Qwen3-8B"],
    "Qwen3-30B-A3B on 16": [*GRPO, "cluster=2x8", "models.policy.path=Qwen/Qwen3-30B-A3B"],
    "llama70b on 256": ["+experiment=llama70b", "cluster=32x8"],
}


def plan(*settings: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "flows.plan", "plan.format=json", *settings]
    return subprocess.run(command, capture_output=True, text=True)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(settings: list[str]) -> list[Any]:
    """Return the seconds, the CPU-seconds, the layouts compiled and the best one's episode, or the refusal."""
    plan(*settings)
    start, cpu_before = time.monotonic(), cpu_seconds()
    done = plan(*settings, "plan.search=true")
    times = [time.monotonic() - start, cpu_seconds() - cpu_before]
    if done.returncode:
        return [*times, None, None, f"refused: {done.stderr.strip().splitlines()[0][:80]}"]
    found = json.loads(done.stdout)
    return [*times, found.get("search", {}).get("compiled"), found["seconds_per_episode"], ""]


def main() -> int:
    rows = [[name, *measure(SEARCHES[name])] for name in sys.argv[1:] or SEARCHES]
    print(tabulate(rows, ["Search", "s", "CPU-s", "compiled", "s an episode, as predicted", ""], "github", ".1f"))
    name, seconds, *_ = max(rows, key=lambda row: row[1])
    print(f"\nThe slowest search, {name}, took {seconds:.1f} s. The target is under {TARGET_S} s.")
    return 0 if seconds < TARGET_S else 1


if __name__ == "__main__":
    sys.exit(main())
