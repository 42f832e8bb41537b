"""This module reads the times in steps.jsonl: of each rank in a step, and of each step in an episode."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from operator import itemgetter
from statistics import median
from typing import Any, NamedTuple

import numpy as np

Record = dict[str, Any]
KINDS_OF_TIME = ("computing", "waiting", "transmitting")
_figures = itemgetter("seconds", "wait_s", "transmit_s", "tokens", "flops")
Episode = tuple[Record, list[Record]]  # its metrics, and the steps of its training


class Place(NamedTuple):
    pool: str
    slot: int
    host: str


@dataclass(frozen=True)
class StepTimes:
    episode: int
    name: str
    model: str
    ranks: tuple[int, ...]
    places: tuple[Place, ...]
    computing: np.ndarray
    waiting: np.ndarray
    transmitting: np.ndarray
    work: np.ndarray  # FLOPs, in which a long sequence weighs more than in a count of tokens

    @property
    def seconds(self) -> np.ndarray:
        return self.computing + self.waiting + self.transmitting


def step_name(step: Record) -> str:
    if step["kind"] == "run":
        return f"{step['stage']} (evaluation)" if step["phase"] == "eval" else str(step["stage"])
    return f"{step['kind']} {step['model']}"


def episode_steps(steps: list[Record]) -> list[Record]:
    """Return the episodes' steps, without loading, the export, the baseline and what came from the journal."""
    timed = (step for step in steps if step["schedule"] in ("train", "eval", "save") and step["episode"])
    return [step for step in timed if step["source"] == "computed" and not step.get("replayed")]


class TimesReader:
    """A `TimesReader` turns lines of steps.jsonl into `StepTimes`. `plan` is the content of plan.json."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self.device = plan["hardware"]["device"]
        # SGLang's calls overlap, and its ranks are inside its server.
        self._opaque = {name for name, model in plan["models"].items() if model["engine"] == "sglang"}
        self._layouts: dict[Any, tuple[tuple[int, ...], tuple[Place, ...]]] = {}

    def read(self, steps: list[Record]) -> list[StepTimes]:
        """Return the times of the stages that ran on slots, without those that the profiler slowed."""
        return [
            self._times(step)
            for step in episode_steps(steps)
            if step["kind"] == "run" and step["slots"] and step["ranks"]
            if step["model"] not in self._opaque and not step.get("profiled")
        ]

    def _times(self, step: Record) -> StepTimes:
        who = tuple(map(itemgetter("rank", "host"), step["ranks"]))
        key = step["pool"], tuple(step["slots"]), who
        if key not in self._layouts:
            places = tuple(Place(step["pool"], step["slots"][rank], host) for rank, host in who)
            self._layouts[key] = tuple(rank for rank, _ in who), places
        seconds, waiting, transmitting, tokens, flops = np.array(list(map(_figures, step["ranks"])), np.float32).T
        computing = np.maximum(seconds - waiting - transmitting, 0)  # on CUDA, collectives overlap computing
        work = flops if flops.any() else tokens
        return StepTimes(
            step["episode"], step_name(step), step["model"], *self._layouts[key], computing, waiting, transmitting, work
        )


def of_the_others(values: np.ndarray) -> np.ndarray:
    """Return for each entry the median of the others. Among few ranks, a slow one would shift the median of all."""
    order = np.argsort(values)
    place, ordered = np.argsort(order), values[order]
    low, high = (len(values) - 2) // 2, (len(values) - 1) // 2
    return (ordered[low + (place <= low)] + ordered[high + (place <= high)]) / 2


def steady_episodes(metrics: list[Record], steps: list[Record]) -> list[Episode]:
    """Return the episodes computed in one go, less the first. `seconds` leaves out evaluations and checkpoints."""
    by_episode: dict[int, list[Record]] = defaultdict(list)
    for step in steps:
        by_episode[step["episode"]].append(step)
    episodes = []
    for row in metrics:
        own = by_episode[row["episode"]]
        held_out = [step for step in own if step["schedule"] == "eval"]
        trained = [step for step in own if step["schedule"] == "train"]
        if not trained:  # a workflow that only evaluates
            trained, held_out = held_out, []
        if not trained or any(map(_is_unusual, trained)) or _has_repeats(trained):
            continue
        # A save is counted with the episode that follows it.
        saves = [step for step in by_episode[row["episode"] - 1] if step["schedule"] == "save"]
        seconds = max(row["seconds"] - _span(held_out) - _span(saves), 0.0)
        episodes.append((row | {"seconds": seconds}, trained))
    return episodes[1:] or episodes


def measured_steps(episodes: list[Episode]) -> dict[str, float]:
    """Return each step's median seconds over the episodes, by its id. An episode's rounds are added up."""
    sums: list[dict[str, float]] = []
    for _, steps in episodes:
        sums.append(defaultdict(float))
        for step in steps:
            sums[-1][step["id"]] += step["end"] - step["start"]
    names = dict.fromkeys(name for one in sums for name in one)
    return {name: median(one[name] for one in sums if name in one) for name in names}


def _is_unusual(step: Record) -> bool:
    return step["source"] != "computed" or any(map(step.get, ("replayed", "profiled", "rows_from_journal")))


def _has_repeats(steps: list[Record]) -> bool:
    """Return whether a step ran twice, as after a lost worker or a resume."""
    return max(Counter((step["id"], step.get("round"), step.get("eval_set")) for step in steps).values()) > 1


def _span(steps: list[Record]) -> float:
    return float(max(step["end"] for step in steps) - min(step["start"] for step in steps)) if steps else 0.0
