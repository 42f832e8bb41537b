"""`python -m benchmarks.health [faults] [sound] [shipped] [rollback] [cost] [--seeds 4 5 6] [--folder KEPT]`."""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.health.runs import DEADLINE, FAULTS, RATE, SHIPPED, SOUND, Bench
from flows.health.findings import read_findings
from flows.health.history import History
from flows.health.signs import readings_of
from flows.runtime import results
from flows.runtime.monitor import Monitor
from flows.store.continuity import stored_config
from flows.store.directory import RunDirectory

SOUND_EPISODES, LONG_RUN = 20, 1000


def faults(bench: Bench, seeds: list[int]) -> None:
    named = 0
    for name, fault in FAULTS.items():
        cells = []
        for seed in seeds:
            found = [one for one in read_findings(bench.faulty(name, fault, seed)) if one.sign in fault.signs]
            # A sign that held before the fault was put in has not named it.
            is_named = bool(found) and fault.onset <= found[0].episode <= fault.onset + DEADLINE
            named += is_named
            cells.append(f"{found[0].sign} after {found[0].episode - fault.onset}" if is_named else "MISSED")
        print(f"{name}: {', '.join(cells)}", flush=True)
    print(f"{named} of {len(FAULTS) * len(seeds)} were named within {DEADLINE} episodes.")


def _say_what_was_found(name: str, run: RunDirectory) -> None:
    found = [f"{one.severity} {one.sign} at {one.episode}" for one in read_findings(run)]
    print(f"{name}: {', '.join(found) or 'nothing'}", flush=True)


def sound(bench: Bench, seeds: list[int]) -> None:
    for name, (workflow, settings) in SOUND.items():
        _say_what_was_found(name, bench.sound(f"sound {name}", workflow, seeds[0], SOUND_EPISODES, *settings))


def shipped(bench: Bench, seeds: list[int]) -> None:
    for experiment in SHIPPED:
        _say_what_was_found(f"+experiment={experiment}", bench.shipped(experiment, seeds[0]))


def rollback(bench: Bench, seeds: list[int]) -> None:
    for seed in seeds:
        for action in ("notify", "rollback"):
            run = bench.sound(action, "grpo", seed, SOUND_EPISODES, f"{RATE}=1e-2", f"health.on_collapse={action}")
            _say_how_it_ended(f"ten times the rate, seed {seed}, {action}", run)
    run = bench.shipped("sentiment", seeds[0], f"{RATE}=5e-4", "health.on_collapse=rollback")
    _say_how_it_ended("the demo at ten times its rate, rollback", run)


def _say_how_it_ended(name: str, run: RunDirectory) -> None:
    metadata = run.metadata()
    before, after = (row["eval_reward_mean"] for row in (metadata.baseline or {}, run.metrics.read()[-1]))
    print(f"{name}: held-out reward {before:.2f} -> {after:.2f} with {len(metadata.rollbacks)} rollbacks", flush=True)


def cost(bench: Bench, seeds: list[int]) -> None:
    spent = [0.0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            began = time.perf_counter()
            try:
                return function(*args)
            finally:
                spent[0] += time.perf_counter() - began

        return call

    with ExitStack() as stack:
        for owner, name in ((Monitor, "examine"), (results, "response_metrics"), (results, "spread_metrics")):
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        run = bench.shipped("bench_grpo", seeds[0])
    rows = run.metrics.read()
    each, episode = spent[0] / len(rows), median(row["seconds"] for row in rows)
    print(f"bench_grpo: the signs take {1000 * each:.1f} ms of an episode's {episode:.1f} s, or {each / episode:.2%}.")
    history = History(rows, stored_config(run), run.metadata())
    long_run = replace(history, rows=[rows[-1] | {"episode": number + 1} for number in range(LONG_RUN)])
    spent[0] = 0.0
    timed(readings_of)(long_run)
    print(f"After {LONG_RUN:,} episodes, reading them takes {1000 * spent[0]:.0f} ms, or {spent[0] / episode:.2%}.")


def main() -> None:
    parts = {part.__name__: part for part in (faults, sound, shipped, rollback, cost)}
    parser = argparse.ArgumentParser("python -m benchmarks.health")
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[4, 5, 6], help="the signs were tuned on 1 to 3, and 100"
    )
    parser.add_argument("--folder", type=Path, help="where the runs stay")
    given = parser.parse_args()
    logging.getLogger("rota").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary:
        bench = Bench((given.folder or Path(temporary)).absolute())
        for name in given.parts or parts:
            parts[name](bench, given.seeds)


if __name__ == "__main__":
    main()
