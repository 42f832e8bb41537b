"""What the fast paths gain on an architecture that Rota has no code for: `python -m benchmarks.fast_paths`."""

import tempfile

from benchmarks.compare import EPISODES, run_rota

# `bench_grpo` has groups of 8.
SETTINGS = ["models.policy.path=EleutherAI/pythia-70m", f"runtime.num_episode={EPISODES}"]


def main() -> None:
    print("GRPO on pythia-70m, with the fast paths and without")
    with tempfile.TemporaryDirectory() as folder:
        fast, plain = (
            run_rota("bench_grpo", folder, *SETTINGS, f"runtime.fast_paths={on}")[0] for on in ("true", "false")
        )
    print(fast, plain, f"  ratio: {plain.seconds / fast.seconds:.2f} (target 2)", sep="\n")


if __name__ == "__main__":
    main()
