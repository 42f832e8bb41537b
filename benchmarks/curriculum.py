"""Counts the tokens that GRPO generates until a held-out reward, with and without `data.curriculum=pass_rate`.

A Llama of 100,000 weights learns three kinds of prompt by SFT. It then always solves `Say`, never solves `Guess`, and
solves a description by chance, since that must have only kind words.
"""

import argparse
import json
import random
import statistics
import tempfile
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.health.task import KIND, THINGS, UNKIND, kindness
from conf.load import load_config
from flows.store.directory import RunDirectory

Row = dict[str, Any]
TEACHING_ROWS, OTHER_ROWS = 40, (108, 280)  # of the descriptions, and in each data set of each of the two other kinds
HELD_OUT_ROWS = 40  # of each kind, so the held-out reward begins near 0.38 and cannot pass 0.67
TARGET, ON_THE_WAY = 0.6, (0.5, 0.55)
RUINED = 0.05  # a run that falls to this has lost even the easy prompts, and is ended
MOST_EPISODES = 250
COMMON = [
    "runtime.offload=never",
    "report.tensorboard=false",
    "report.samples_per_episode=0",
    "runtime.keep_best=false",
]


def solved(prompt: str, response: str, row: Row) -> float:
    if row["kind"] != "describe":
        return float(response == row["answer"])
    return float(kindness(prompt, response, row) == 1)


def write_data(folder: Path) -> None:
    draw, rows = random.Random(0), {}

    def description() -> str:
        *first, last = draw.sample(KIND + UNKIND, draw.choice((2, 3)))
        return f" {', '.join(first)} and {last}."

    def code() -> str:
        return f" {draw.randrange(10**15, 10**16)}."

    for kind in ("say", "guess", "describe"):
        rows[kind] = []
        openings = list(product(("The", "My", "That", "Our"), ("is", "was", "looks", "seems")))
        for (first, verb), thing in product(draw.sample(openings, len(openings)), THINGS):
            prompt, answer = {
                "say": (f"Say: {first} {thing} {verb}", " what it is, and no more."),
                "guess": (f"Guess: {first} {thing} {verb}", code()),
                "describe": (f"{first} {thing} {verb}", ""),
            }[kind]
            rows[kind].append({"prompt": prompt, "kind": kind, "answer": answer})
    imitated = [
        {"prompt": row["prompt"], "completion": {"say": row["answer"], "guess": code()}.get(kind) or description()}
        for kind in rows
        for row in rows[kind][:-HELD_OUT_ROWS] * (8 if kind == "describe" else 2)
    ]
    files = {
        "sft": imitated,
        **{f"train-{n}": rows["say"][:n] + rows["guess"][:n] + rows["describe"][:TEACHING_ROWS] for n in OTHER_ROWS},
        "eval": [row for own in rows.values() for row in own[-HELD_OUT_ROWS:]],
    }
    for name, content in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))


def starting_model(folder: Path) -> Path:
    from tests.support.in_process import run_config

    settings = ["workflow=sft", "models.policy.path=random:llama", f"runtime.data_path={folder}/sft.jsonl", *COMMON]
    settings += ["models.policy.optimizer={lr:3e-3,schedule:linear}", "runtime.num_episode=16"]
    settings += ["runtime.sample_per_episode=1024", "runtime.train_global_batch_size=16"]
    settings += ["runtime.train_micro_batch_size=16", f"runtime.output_dir={folder}/sft"]
    return run_config(load_config(settings)).export


def train_to_the_target(folder: Path, model: Path, others: int, curriculum: str, rate: float, seed: int) -> list[Row]:
    """Return the metrics of a run that ends at `TARGET`, at `RUINED` or after `MOST_EPISODES`."""
    from tests.support.in_process import Interrupted, run_config

    def has_ended(row: Row) -> bool:
        return "eval_reward_mean" in row and not RUINED < row["eval_reward_mean"] < TARGET

    def stop_at_the_target(schedule: Any, step: Any) -> None:
        if any(map(has_ended, schedule.loop.results.history.values())):
            raise Interrupted

    directory = RunDirectory(folder / f"{others}-{curriculum}-{rate:g}-{seed}")
    settings = ["workflow=grpo", f"models.policy.path={model}", f"runtime.output_dir={directory.path}", *COMMON]
    settings += [f"runtime.data_path={folder}/train-{others}.jsonl", f"runtime.eval_data_path={folder}/eval.jsonl"]
    settings += [f"models.reward={{function:'{__file__}:solved',num_cpu:1}}", "algorithm.kl_coef=0"]
    settings += ["runtime.sample_per_episode=128", "runtime.train_micro_batch_size=128", "sampling.max_new_tokens=28"]
    settings += ["runtime.generation_batch_size=512", "runtime.chunk_size=1024", "runtime.eval_episode_interval=5"]
    settings += [f"runtime.num_episode={MOST_EPISODES}", f"runtime.seed={seed}", f"data.curriculum={curriculum}"]
    if not (directory.exists and any(map(has_ended, directory.metrics.read()))):
        with suppress(Interrupted):
            run_config(load_config([*settings, f"models.ppo_policy.optimizer.lr={rate}"]), stop_at_the_target)
    return directory.metrics.read()


def tokens_until(rows: list[Row], reward: float) -> float:
    """Return the tokens that training had generated at the first evaluation that reached `reward`, or infinity."""
    last = next((row["episode"] for row in rows if row.get("eval_reward_mean", 0) >= reward), None)
    return sum(row["response_tokens"] for row in rows[:last]) if last else float("inf")


def report(runs: dict[tuple[str, float], list[list[Row]]]) -> None:
    """Print each run's tokens, and compare the medians of each side's best learning rate."""
    for reward in (*ON_THE_WAY, TARGET):
        medians = {}
        for (curriculum, rate), own in runs.items():
            tokens = [tokens_until(rows, reward) for rows in own]
            medians[curriculum] = min(statistics.median(tokens), medians.get(curriculum, float("inf")))
            print(f"  curriculum {curriculum}, lr {rate:g}: {', '.join(f'{one:,.0f}' for one in tokens)}")
        without, drawn = medians["none"], medians["pass_rate"]
        print(f"Tokens to {reward}: {without:,.0f} without the curriculum, {drawn:,.0f} with it: {drawn / without:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the runs, and takes those that are there")
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3], help="each side gets its best")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        write_data(folder)
        model, seeds = starting_model(folder), range(arguments.seeds)
        for others in OTHER_ROWS:
            print(f"{TEACHING_ROWS} of {TEACHING_ROWS + 2 * others} prompts teach")
            sides = product(("none", "pass_rate"), arguments.rates)
            report(
                {side: [train_to_the_target(folder, model, others, *side, seed) for seed in seeds] for side in sides}
            )


if __name__ == "__main__":
    main()
