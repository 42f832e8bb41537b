"""This module reads the times in steps.jsonl: of each rank in a step, and of each step in an episode."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

Record = dict[str, Any]
KINDS_OF_TIME = ("computing", "waiting", "transmitting")
_figures = itemgetter("seconds", "wait_s", "transmit_s", "tokens", "flops")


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
