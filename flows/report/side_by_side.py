"""All that `flows.report` says of several runs: their scores, the settings in which they differ, and their speed."""

from collections.abc import Iterator
from glob import escape
from pathlib import PurePath
from typing import Any

from tabulate import tabulate

from conf.errors import Refusal
from flows.report.charts import overlaid_charts
from flows.report.compare import Comparison, compare
from flows.report.history import History
from flows.report.scores import common_metric, standings

SETTINGS_SHOWN, LONGEST_VALUE = 20, 60
NOT_COMPARED = ("runtime.output_dir", "runtime.allow_changes", "workflow.stages", "workflow.eval", "workflow.links")
SCORING_OPS = {"reward_mean": "score", "reverse_kl": "teacher_logprobs"}  # their models set the metric's scale
SCALE_SETTINGS = ("path", "revision", "label", "function", "url", "judge", "call.args")


class SideBySide:
    def __init__(self, runs: list[History]) -> None:
        self.runs = dict(zip(_names(runs), runs, strict=True))
        metric = common_metric(runs)
        self.standings = standings(self.runs, metric) if metric else []
        self._settings = _differing([dict(_flat(run.settings)) for run in runs])
        self.notes = [] if self.standings else ["These runs have no score in common."]
        if metric and self.standings and (keys := _of_the_scale(runs, metric.name, list(self._settings))):
            self.notes.append(f"The runs differ in {', '.join(keys)}, so their scores may not be on one scale.")
        self.speeds: list[Comparison] = []
        refusals = []
        first, *others = self.runs
        for other in others:
            try:
                self.speeds.append(compare(self.runs[first], self.runs[other], (first, other)))
            except Refusal as refusal:
                refusals.append(refusal)
        if not (self.standings or self.speeds):
            raise Refusal(f"{self.notes[0]} {refusals[0]}")

    def settings(self) -> list[dict[str, str]]:
        """A row for each setting that differs, with its newest values."""
        rows = [
            {"": key, **{name: _shown(value) for name, value in zip(self.runs, values, strict=True)}}
            for key, values in self._settings.items()
        ]
        more = {"": f"and {len(rows) - SETTINGS_SHOWN} more", **dict.fromkeys(self.runs, "")}
        return rows if len(rows) <= SETTINGS_SHOWN else [*rows[:SETTINGS_SHOWN], more]

    def charts(self) -> dict[str, str]:
        """With many runs, the best are drawn."""
        order = [score.run for standing in self.standings for score in standing.scores]
        runs = {name: self.runs[name] for name in dict.fromkeys([*order, *self.runs])}
        return overlaid_charts(runs, {standing.metric: standing.title for standing in self.standings})

    def changes(self) -> list[str]:
        return [f"{name}: {line}" for name, run in self.runs.items() for line in run.changes_in_words()]

    def __str__(self) -> str:
        parts = ["\n".join([f"{one.title}:", _table(one.rows()), *one.verdicts]) for one in self.standings]
        parts += self.notes
        if self._settings:
            parts.append(f"Settings that differ:\n{_table(self.settings())}")
        if changes := self.changes():
            parts.append("\n".join(["Changes on the way:", *changes]))
        parts += [str(speed) if len(self.runs) == 2 else "\n".join(speed.summary()) for speed in self.speeds]
        return "\n\n".join(parts)


def _names(runs: list[History]) -> list[str]:
    """Each folder's name, with as many of its parents as tell it from the others."""
    paths = [run.directory.path.absolute().parts for run in runs]
    if len(set(paths)) < len(paths):
        return [f"{parts[-1]} ({number})" for number, parts in enumerate(paths, 1)]
    depth = next(
        depth for depth in range(1, 1 + max(map(len, paths))) if len({p[-depth:] for p in paths}) == len(paths)
    )
    return ["/".join(parts[-depth:]) for parts in paths]


def _flat(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _differing(settings: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """A setting that a run lacks is newer than that run, unless it is an entry of the user's."""
    differing = {}
    for key in dict.fromkeys(key for own in settings for key in own if not key.startswith(NOT_COMPARED)):
        is_entry = key.startswith("algorithm.rewards.") or "args." in key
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
    prefixes = [f"models.{model}.{setting}" for model in models for setting in SCALE_SETTINGS]
    prefixes += ["algorithm.rewards"] if metric == "reward_mean" else []
    prefixes += ["data.train_on"] if metric == "loss" else []
    edited = [model for model in sorted(models) if len({_code_digests(run, model) for run in runs} - {()}) > 1]
    code = [f"the code of models.{model}.function" for model in edited if f"models.{model}.function" not in keys]
    return [key for key in keys if key.startswith(tuple(prefixes))] + code


def _code_digests(run: History, model: str) -> tuple[str, ...]:
    """Of the run's copy of a reward's file, which may have been edited between two runs."""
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
