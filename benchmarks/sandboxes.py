"""What a sandbox costs, and what RL teaches with one: `python -m benchmarks.sandboxes [overhead] [code]`."""

import gc
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median, quantiles

import psutil

from benchmarks.agents import train
from conf.schema.sandbox import SandboxConfig
from flows.store.samples import read_samples
from stages.sandbox import open_sandbox
from stages.sandbox.mounts import own_python

RUNS, TIMED = 10_000, 500
# Each program leaves a file and a process behind, for the sandbox to clear away.
PROGRAM = """import os, time
open("left", "w").write("x" * 2**16)
print(int(input()) * 7, flush=True)
os.fork() or time.sleep(600)
"""
QUIET = "print(int(input()) * 7)"


def in_a_sandbox(program: str) -> None:
    with open_sandbox(SandboxConfig()) as sandbox:
        assert sandbox.run([sandbox.python, "-S", "-c", program], b"6\n", 60).stdout == b"42\n"


def unconfined(program: str) -> None:
    command = [own_python().executable, "-S", "-c", program]
    assert subprocess.run(command, input=b"6\n", capture_output=True, check=True).stdout == b"42\n"


def holdings(folder: Path) -> dict[str, int]:
    gc.collect()
    time.sleep(5)  # Linux frees namespaces in the background
    own, memory = psutil.Process(), psutil.virtual_memory()
    return {
        "own memory, MiB": own.memory_info().rss >> 20,
        "the machine's memory in use, MiB": (memory.total - memory.available) >> 20,
        "the machine's shared memory, MiB": memory.shared >> 20,
        "the machine's processes": sum(bool(one.info["cmdline"]) for one in psutil.process_iter(["cmdline"])),
        "own descriptors": own.num_fds(),
        "own threads": own.num_threads(),
        "mounts": len(Path("/proc/self/mountinfo").read_text().splitlines()),
        "temporary files": sum(len(os.listdir(place)) for place in (folder, tempfile.gettempdir(), "/dev/shm")),
    }


def overhead(folder: Path) -> None:
    milliseconds: dict[str, list[float]] = {"unconfined": [], "in_a_sandbox": []}
    for _ in range(TIMED):
        for run in (unconfined, in_a_sandbox):
            began = time.perf_counter()
            run(QUIET)
            milliseconds[run.__name__].append(1000 * (time.perf_counter() - began))
    for name, times in milliseconds.items():
        print(f"{name}: median {median(times):.1f} ms, 99th percentile {quantiles(times, n=100)[-1]:.1f} ms")
    before = holdings(folder)
    for _ in range(RUNS):
        in_a_sandbox(PROGRAM)
    for name, after in holdings(folder).items():
        print(f"{name}: {before[name]} before {RUNS:,} sandboxes, {after} after")


def code(folder: Path) -> None:
    began = time.monotonic()
    directory = train(folder / "code", "+experiment=code", "report.samples_per_episode=512")
    print(f"{(time.monotonic() - began) / 60:.1f} min")
    for episode in (0, directory.metrics.read()[-1]["episode"]):
        verdicts = Counter(
            sample["extras"]["reward"]["verdict"] for sample in read_samples(directory.path, "eval", episode)
        )
        print(f"held out, after episode {episode}: {verdicts['passed']} of {verdicts.total()} pass", dict(verdicts))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or ["overhead", "code"]:
            {"overhead": overhead, "code": code}[name](Path(scratch))
