"""The speed of two runs: how well the second scales, and which steps, kind of time and rank explain the loss.

The ideal is that work divides evenly over the slots. So the first run's times are scaled by the ratio of the work
in an episode, and by the inverse ratio of the slots. That holds for a larger batch as well as for the same one.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from tabulate import tabulate

from conf.errors import Refusal
from flows.analysis.times import KINDS_OF_TIME, episode_steps, of_the_others, step_name
from flows.plan.estimates.nodes import slots_in_words
from flows.report.history import History

OTHER = "other"  # what no rank's meter explains: the driver, moving data, and steps that are not stages
STEPS_SHOWN = 10
NO_LOSS, STANDS_OUT = 0.95, 1.15


@dataclass(frozen=True)
class Pace:
    """A run's mean episode."""

    name: str
    slots: int
    words: str
    seconds: float
    samples: int
    steps: dict[str, Counter[str]]  # seconds, by step and kind of time


@dataclass(frozen=True)
class Comparison:
    first: Pace
    second: Pace
    efficiency: float
    lost: dict[str, dict[str, float]]  # seconds an episode beyond the ideal, by step and kind of time
    rank: str  # a sentence on the rank that stands out in the step that loses most

    def summary(self) -> list[str]:
        lines = [
            f"{pace.name}: {pace.words}, {pace.samples} samples in {pace.seconds:.2f} s an episode."
            for pace in (self.first, self.second)
        ]
        ideal = self.second.seconds * self.efficiency
        speed = (self.second.samples / self.second.seconds) / (self.first.samples / self.first.seconds)
        lines.append(
            f"Scaling efficiency: {self.efficiency:.0%}. {speed:.2f} times the samples a second, where "
            f"{self.second.slots / self.first.slots:.3g} is ideal. An ideal episode would take {ideal:.2f} s."
        )
        kinds = sum(map(Counter, self.lost.values()), Counter[str]())
        if self.efficiency < NO_LOSS and kinds:
            step = next(iter(self.lost))
            shares = ", ".join(f"{kind} {seconds / kinds.total():.0%}" for kind, seconds in kinds.most_common())
            lines.append(
                f"Most is lost in {step}: {sum(self.lost[step].values()):.2f} s an episode. By kind: {shares}."
            )
            lines += [self.rank] if self.rank else []
        return lines

    def rows(self) -> list[dict[str, str]]:
        return [
            {
                "step": name,
                "first (s)": f"{self.first.steps.get(name, Counter()).total():.3f}",
                "second (s)": f"{self.second.steps.get(name, Counter()).total():.3f}",
                "beyond ideal": f"{sum(kinds.values()):+.3f}",
                **{kind: f"{seconds:+.3f}" for kind, seconds in kinds.items()},
            }
            for name, kinds in list(self.lost.items())[:STEPS_SHOWN]
        ]

    def __str__(self) -> str:
        table = tabulate(self.rows(), "keys", "plain", disable_numparse=True, stralign="right", colalign=["left"])
        return "\n".join([*self.summary(), "", table])


def compare(first: History, second: History, names: tuple[str, str] = ("", "")) -> Comparison:
    if first.plan["workflow"] != second.plan["workflow"]:
        raise Refusal(
            f"'{first.directory.path}' is a run of {first.plan['workflow']}, and '{second.directory.path}' of "
            f"{second.plan['workflow']}. Compare two runs of one workflow."
        )
    one, other = _pace(first, names[0]), _pace(second, names[1])
    scale = (other.samples / one.samples) * (one.slots / other.slots)
    lost = {
        name: {
            kind: other.steps.get(name, Counter())[kind] - scale * one.steps.get(name, Counter())[kind]
            for kind in (*KINDS_OF_TIME, OTHER)
        }
        for name in one.steps | other.steps
    }
    lost = dict(sorted(lost.items(), key=lambda item: -sum(item[1].values())))
    return Comparison(one, other, scale * one.seconds / other.seconds, lost, _rank(second, next(iter(lost), "")))


def _pace(run: History, label: str) -> Pace:
    steps = episode_steps(run.steps)
    whole = {step["episode"] for step in steps} - {step["episode"] for step in run.steps if _distorts(step)}
    rows = [row for row in run.metrics if row["episode"] in whole]
    if not rows:
        raise Refusal(f"'{run.directory.path}' has no whole episode to compare yet.")
    rows = rows[1:] or rows  # the first warms up
    episodes = {row["episode"] for row in rows}
    spent: dict[str, Counter[str]] = defaultdict(Counter)
    for step in steps:
        if step["episode"] in episodes:
            name = step_name(step) if step["kind"] == "run" else step["kind"]
            spent[name][OTHER] += (step["end"] - step["start"]) / len(rows)
    for times in run.times:
        for kind in KINDS_OF_TIME if times.episode in episodes else ():
            seconds = float(getattr(times, kind).mean()) / len(rows)
            spent[times.name].update({kind: seconds, OTHER: -seconds})
    slots = max(run.plan["total_gpus"], 1)
    return Pace(
        label or run.directory.path.name,
        slots,
        slots_in_words(slots, run.plan["hardware"]["device"]),
        sum(row["seconds"] for row in rows) / len(rows),
        run.settings["runtime"]["sample_per_episode"],
        spent,
    )


def _distorts(step: dict[str, Any]) -> bool:
    return step["source"] != "computed" or bool(step.get("replayed") or step.get("profiled"))


def _rank(run: History, name: str) -> str:
    """The rank that the others wait for is the one that waits least. Whether that is a fault, the verdicts say."""
    steps = [step for step in run.times if step.name == name and len(step.ranks) > 1]
    steps = [step for step in steps if step.places == steps[-1].places]
    if not steps:
        return ""
    computing, waiting, transmitting = (np.mean([getattr(step, kind) for step in steps], 0) for kind in KINDS_OF_TIME)
    busy = computing + transmitting
    index = int(busy.argmax())
    if busy[index] < STANDS_OUT * of_the_others(busy)[index]:
        return f"In {name}, all ranks are about equally busy."
    wording = "computes for {:.2f} s, waits for {:.2f} s and transmits for {:.2f} s"
    figures = np.array([computing, waiting, transmitting])
    own, peers = wording.format(*figures[:, index]), wording.format(*np.median(np.delete(figures, index, 1), 1))
    where = f"rank {steps[-1].ranks[index]} on {steps[-1].places[index].host}"
    return f"The busiest in {name} is {where}: it {own}. Its median peer {peers}."
