"""What running ahead and instalments gain: `python -m benchmarks.rollouts [ahead] [instalments]`."""

import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import mean, median
from typing import Any
from unittest.mock import patch

from benchmarks.compare import WARM_UP, Result, run_rota
from conf.load import CONF_DIR

Steps = list[dict[str, Any]]
COUNTING = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25,"
SAMPLES, LONGEST, TOKENS_PER_ROUND = 32, 256, 64
# Both workloads are `bench_ppo` with the policy alone: no reference, no critic, and a rule as the reward.
POLICY_ALONE = [
    *("workflow=reinforce_pp", "algorithm.kl_coef=0", "algorithm.recompute_logprobs=always"),
    *("models.reward.function=length", "models.reward.num_cpu=1", "models.ppo_policy.optimizer.lr=1e-7"),
    f"runtime.train_global_batch_size={SAMPLES}",
]
EQUAL_WORK = [*POLICY_ALONE, "runtime.colocation=[]", "sampling.max_new_tokens=24"]
LONG_TAILED = [
    *(*POLICY_ALONE, "runtime.num_episode=20", "data.shuffle=false", "data.max_prompt_tokens=64"),
    *(f"sampling.max_new_tokens={LONGEST}", "sampling.ignore_eos=false", "sampling.stop=['.']"),
    "sampling.temperature=0.7",
]


def seconds_of(steps: Steps, episode: int, models: tuple[str, ...]) -> float:
    own = [step for step in steps if (step["episode"], step["schedule"], step["kind"]) == (episode, "train", "run")]
    return sum(step["end"] - step["start"] for step in own if step["model"] in models)


def sides(result: Result, steps: Steps) -> tuple[float, float]:
    """The median seconds of generating and of learning."""
    counted = [row["episode"] for row in result.episodes[WARM_UP:]]
    generating, learning = (
        median(seconds_of(steps, episode, (model,)) for episode in counted) for model in ("policy", "ppo_policy")
    )
    return generating, learning


def balanced_batch_size(folder: str) -> int:
    """The sampler's batch size at which both sides take about as long. That differs from machine to machine."""
    trial = 4
    settings = [f"runtime.generation_batch_size={trial}", f"runtime.num_episode={WARM_UP + 1}"]
    generating, learning = sides(*run_rota("bench_ppo", folder, *EQUAL_WORK, *settings))
    return max(round(trial * generating / learning), 1)


@patch.dict(os.environ, OMP_NUM_THREADS="1")
def ahead(folder: str) -> None:
    batch_size = f"runtime.generation_batch_size={balanced_batch_size(folder)}"
    print(f"running ahead, on one core for each side, with {batch_size}")
    seconds = []
    for staleness in (0, 1):
        result, steps = run_rota("bench_ppo", folder, *EQUAL_WORK, batch_size, f"runtime.max_staleness={staleness}")
        generating, learning = sides(result, steps)
        seconds.append(result.seconds)
        print(f"  max_staleness={staleness}: {result.seconds:.2f} s an episode;", end=" ")
        print(f"generating {generating:.2f} s, learning {learning:.2f} s", flush=True)
    print(f"  an episode over its longer side: {seconds[1] / max(generating, learning):.2f} (target 1.1)")
    print(f"  as fast as without: {seconds[0] / seconds[1]:.2f} times (target 1.6)")


def instalments(folder: str) -> None:
    """A review ends with its sentence. One prompt in each batch has the model count, which it goes on with."""
    reviews = (CONF_DIR / "data" / "bench_reviews.jsonl").read_text().splitlines()
    lines = [review if number % SAMPLES else json.dumps({"prompt": COUNTING}) for number, review in enumerate(reviews)]
    (data := Path(folder) / "long-tailed.jsonl").write_text("\n".join(lines))
    print("instalments, on shared slots")
    rates = []
    for per_round in ("null", TOKENS_PER_ROUND):
        settings = [f"runtime.data_path={data}", f"sampling.tokens_per_round={per_round}"]
        result, steps = run_rota("bench_ppo", folder, *LONG_TAILED, *settings)
        counted = result.episodes[len(result.episodes) // 2 :]  # by then the long responses have filled their places
        tokens = sum(row["response_tokens"] for row in counted)
        rates.append(tokens / sum(seconds_of(steps, row["episode"], ("policy",)) for row in counted))
        length, cut = (mean(row[name] for row in counted) for name in ("response_length", "truncated_fraction"))
        print(f"  tokens_per_round={per_round}: {rates[-1]:.0f} tokens a second of generation;", end=" ")
        print(f"{length:.1f} tokens a response, and {cut:.1%} have {LONGEST}, or {LONGEST / length:.1f} times that")
    print(f"  gain: {rates[1] / rates[0]:.2f} times (target 1.4)")


if __name__ == "__main__":
    parts = {"ahead": ahead, "instalments": instalments}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](scratch)
