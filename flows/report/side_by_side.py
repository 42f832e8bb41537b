"""`SideBySide` compares several runs: their scores, the settings in which they differ, and their speed."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from glob import escape
from itertools import count
from pathlib import PurePath
from typing import Any

import numpy as np
from tabulate import tabulate

from conf.errors import Refusal
from flows.analysis.times import KINDS_OF_TIME, episode_steps, of_the_others, step_name
from flows.plan.estimates.nodes import slots_in_words
from flows.report.charts import COLOURS, Chart, overlaid_charts
from flows.report.history import History
from flows.report.sample_rows import flattened
from flows.report.scores import common_metric, standings

OTHER = "other"  # what no rank's meter explains: the driver, moving data, and steps that are not stages
STEPS_SHOWN = 10
NO_LOSS, STANDS_OUT = 0.95, 1.15
SETTINGS_SHOWN, LONGEST_VALUE = 20, 60
NOT_COMPARED = ("runtime.output_dir", "runtime.allow_changes", "workflow.stages", "workflow.eval", "workflow.links")
SCORING_OPS = {"reward_mean": "score", "reverse_kl": "teacher_logprobs"}  # their models set the metric's scale
SCALE_SETTINGS = ("path", "revision", "label", "function", "url", "judge", "call.args")


@dataclass(frozen=True)
class Pace:
    """A `Pace` describes a run's mean episode."""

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
            lost_s = sum(self.lost[step].values())
            lines.append(f"Most is lost in {step}: {lost_s:.2f} s an episode. By kind: {shares}.")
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
        return "\n".join([*self.summary(), "", _table(self.rows())])


def compare(first: History, second: History, names: tuple[str, str] = ("", "")) -> Comparison:
    """Find how well `second` scales, and which steps, kind of time and rank explain the loss.

    The ideal is that work divides evenly over the slots. So the first run's times are scaled by the ratio of the work
    in an episode, and by the inverse ratio of the slots. That holds for a larger batch as well as for the same one.
    """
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
    """Describe the busiest rank of the step `name`. `Stragglers` decides whether that is a fault."""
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


class SideBySide:
    def __init__(self, runs: list[History], names: list[str] | None = None) -> None:
        self.runs = dict(zip(names or _names(runs), runs, strict=True))
        metric = common_metric(runs)
        self.standings = standings(self.runs, metric) if metric else []
        self._settings = _differing([dict(flattened(run.settings)) for run in runs])
        self.notes = [] if self.standings else ["These runs have no score in common."]
        if metric and self.standings and (keys := _of_the_scale(runs, metric.name, list(self._settings))):
            self.notes.append(f"The runs differ in {', '.join(keys)}, so their scores may not be on one scale.")

    @property
    def speeds(self) -> list[Comparison]:
        return [speed for speed in self._speeds if isinstance(speed, Comparison)]

    @cached_property
    def _speeds(self) -> list[Comparison | Refusal]:
        """Hold each run against the first. That reads all their steps, so it waits until it is asked for."""
        speeds: list[Comparison | Refusal] = []
        first, *others = self.runs
        for other in others:
            try:
                speeds.append(compare(self.runs[first], self.runs[other], (first, other)))
            except Refusal as refusal:
                speeds.append(refusal)
        return speeds

    def require_something_in_common(self) -> None:
        if not (self.standings or self.speeds):
            raise Refusal(f"{self.notes[0]} {self._speeds[0]}")

    def settings(self, shortened: bool = True) -> list[dict[str, str]]:
        """Return a row for each setting that differs, with its newest values."""
        rows = [
            {"": key, **{name: _shown(value) for name, value in zip(self.runs, values, strict=True)}}
            for key, values in self._settings.items()
        ]
        more = {"": f"and {len(rows) - SETTINGS_SHOWN} more", **dict.fromkeys(self.runs, "")}
        return [*rows[:SETTINGS_SHOWN], more] if shortened and len(rows) > SETTINGS_SHOWN else rows

    def charts(self) -> list[Chart]:
        """Return the runs' curves together. Of many runs, only the best are drawn."""
        order = [score.run for standing in self.standings for score in standing.scores]
        best = list(dict.fromkeys([*order, *self.runs]))[: len(COLOURS)]
        runs = {name: run for name, run in self.runs.items() if name in best}  # a new leader keeps its colour
        return overlaid_charts(runs, {standing.metric: standing.title for standing in self.standings})

    def changes(self) -> list[str]:
        return [f"{name}: {line}" for name, run in self.runs.items() for line in run.changes_in_words()]

    def collapses(self) -> list[str]:
        collapsed = {name: run.collapse for name, run in self.runs.items() if run.collapse}
        return [f"{name} is collapsed: {one.sign}, since episode {one.onset}." for name, one in collapsed.items()]

    def __str__(self) -> str:
        parts = ["\n".join([f"{one.title}:", _table(one.rows()), *one.conclusions]) for one in self.standings]
        parts += self.notes + self.collapses()
        if self._settings:
            parts.append(f"Settings that differ:\n{_table(self.settings())}")
        if changes := self.changes():
            parts.append("\n".join(["Changes on the way:", *changes]))
        parts += [str(speed) if len(self.runs) == 2 else "\n".join(speed.summary()) for speed in self.speeds]
        return "\n\n".join(parts)


def _names(runs: list[History]) -> list[str]:
    """Return each run's folder name, with as many of its parents as tell it from the others."""
    paths = [run.directory.path.absolute().parts for run in runs]
    if len(set(paths)) < len(paths):
        return [f"{parts[-1]} ({number})" for number, parts in enumerate(paths, 1)]
    depth = next(depth for depth in count(1) if len({parts[-depth:] for parts in paths}) == len(paths))
    return ["/".join(parts[-depth:]) for parts in paths]


def _differing(settings: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return the settings that differ. One that a run lacks is newer than that run, unless it is a user's entry."""
    differing = {}
    for key in dict.fromkeys(key for own in settings for key in own if not key.startswith(NOT_COMPARED)):
        is_entry = key.startswith(("algorithm.rewards.", "tasks.")) or "args." in key
        values = [own.get(key) for own in settings]
        known = [own.get(key) for own in settings if is_entry or key in own]
        if any(value != known[0] for value in known):
            differing[key] = values
    return differing


def _of_the_scale(runs: list[History], metric: str, keys: list[str]) -> list[str]:
    workflows = [run.settings["workflow"] for run in runs]
    stages = [stage for workflow in workflows for stage in (workflow["eval"] or workflow["stages"]).values()]
    scoring = [stage for stage in stages if stage["op"] == SCORING_OPS.get(metric)]
    models = {model for stage in scoring for model in stage["sum_of"] or [stage["model"]]}
    tasks = {name: task for run in runs for name, task in (run.settings.get("tasks") or {}).items()}
    tasks = {name: task for name, task in tasks.items() if scoring and runs[0].task in (name, "")}
    models |= {model for task in tasks.values() for model in task["rewards"]}
    prefixes = [f"models.{model}.{setting}" for model in models for setting in SCALE_SETTINGS]
    prefixes += [f"tasks.{name}.rewards" for name in tasks]
    prefixes += ["algorithm.rewards"] if metric == "reward_mean" else []
    prefixes += ["data.train_on"] if metric == "loss" else []
    edited = [model for model in sorted(models) if len({_code_digests(run, model) for run in runs} - {()}) > 1]
    code = [f"the code of models.{model}.function" for model in edited if f"models.{model}.function" not in keys]
    return [key for key in keys if key.startswith(tuple(prefixes))] + code


def _code_digests(run: History, model: str) -> tuple[str, ...]:
    """Return the digests of the run's copy of a reward's file, which may have been edited between two runs."""
    function = run.settings.get("models", {}).get(model, {}).get("function") or ""
    place = function.rpartition(":")[0]
    name = f"files-*/{escape(PurePath(place).name)}" if place.endswith(".py") else f"{place.replace('.', '/')}.py"
    copies = run.directory.metadata().code
    return tuple(sorted(digest for copy, digest in copies.items() if PurePath(copy).match(name)))


def _shown(value: Any) -> str:
    text = "null" if value is None else str(value)
    return text if len(text) <= LONGEST_VALUE else f"...{text[-LONGEST_VALUE:]}"


def _table(rows: list[dict[str, str]]) -> str:
    return tabulate(rows, "keys", "plain", disable_numparse=True, stralign="right", colalign=["left"])
