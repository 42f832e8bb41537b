"""Peak memory of all processes at ten times the samples: `python -m benchmarks.memory [EXPERIMENT ...]`."""

import sys
import tempfile

from benchmarks.compare import GB, run_rota

EXPERIMENTS = ("bench_ppo", "bench_grpo")
SAMPLES = (32, 320)


def measure(experiment: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        few, many = (
            run_rota(experiment, folder, f"runtime.sample_per_episode={samples}", "runtime.num_episode=2")[0]
            for samples in SAMPLES
        )
    peaks = f"{few.peak_bytes / GB:.2f} GB, then {many.peak_bytes / GB:.2f} GB"
    print(f"{experiment} at {SAMPLES[0]} and at {SAMPLES[1]} samples")
    print(f"  peak memory: {peaks}, {many.peak_bytes / few.peak_bytes - 1:+.1%} (target +5%)")
    print(f"  time per sample: {many.seconds / 10 / few.seconds - 1:+.1%} (target +10%)", flush=True)


if __name__ == "__main__":
    for experiment in sys.argv[1:] or EXPERIMENTS:
        measure(experiment)
