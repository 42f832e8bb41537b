"""What the fast paths gain on a model that Rota has no code for: `python -m benchmarks.fast_paths [PROMPTS]`."""

import sys
import tempfile

from benchmarks.compare import EPISODES, run_rota

# `bench_grpo` has groups of 8.
SETTINGS = ["models.policy.path=EleutherAI/pythia-70m", f"runtime.num_episode={EPISODES}", "data.max_prompt_tokens=384"]
# A base model is usually shown worked examples.
EXAMPLES = " ".join(
    f"{name} goes to the market in the morning with {had} {things} in a bag. Later in the day a friend gives {name} "
    f"{more} more {things}. How many {things} does {name} have now? Answer in one short sentence and end with the "
    f"final number. The number of {things} is now {had + more}."
    for name, things, had, more in [("Omar", "pears", 3, 4), ("Lena", "stamps", 6, 5), ("Ravi", "shells", 2, 7)]
)
PROMPTS = {"zero-shot": [], "three-shot": [f"data.system_prompt='{EXAMPLES}'"]}


def main() -> None:
    for prompts in sys.argv[1:] or PROMPTS:
        print(f"GRPO on pythia-70m, {prompts}, with the fast paths and without")
        with tempfile.TemporaryDirectory() as folder:
            fast, plain = (
                run_rota("bench_grpo", folder, *SETTINGS, *PROMPTS[prompts], f"runtime.fast_paths={on}")[0]
                for on in ("true", "false")
            )
        print(fast, plain, f"  ratio: {plain.seconds / fast.seconds:.2f} (target 2)", sep="\n", flush=True)


if __name__ == "__main__":
    main()
