"""This module chooses the curves that the report, the viewer and Prefect's artifacts show."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, Literal

from flows.report.benchmarks import benchmark_scores
from flows.report.history import History, curve
from flows.store.task_metrics import OF_ANY_TASK, tasks_in

Points = list[tuple[int, float]]  # each episode with its value
COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#a16207", "#111827")
GREY = "#6b7280"
SEVERITIES = {"notice": "#d97706", "collapse": "#dc2626"}
PARTS_A_CHART = 4
# From a chart's title to its lines: metrics, and what the legend calls them.
CHARTS = {
    "Reward": {"reward_mean": "training", "eval_reward_mean": "held out"},
    "KL to the reference": {"kl": "nats a response"},
    "Reverse KL to the teacher": {"reverse_kl": "training", "eval_reverse_kl": "held out"},
    "Accuracy": {"accuracy": "training", "eval_accuracy": "held out"},
    "Loss": {"policy_loss": "policy", "value_loss": "critic", "reward_loss": "reward model", "eval_loss": "held out"},
    "Response length": {"response_length": "training", "eval_response_length": "held out"},
    "Turns and calls": {"turns": "turns a rollout", "tool_calls": "tool calls", "tool_errors": "tool errors"},
    "Time in tools": {"tool_seconds": "seconds a rollout"},
    "Entropy": {"entropy": "nats a token"},
    "Gradient norm": {"policy_grad_norm": "policy", "value_grad_norm": "critic", "reward_grad_norm": "reward model"},
    "Log-probability gap": {"logprob_gap": "sampler to trainer"},
    "Staleness": {"staleness_max": "episodes, of the oldest token"},
    "Stale tokens": {"stale_token_fraction": "share of the batch"},
    "Groups": {"groups_trained": "trained on", "groups_dropped": "dropped", "groups_pending": "pending"},
    "Curriculum": {"resting_fraction": "share of the prompts that rest"},
    "Rounds an episode": {"rounds": "sampling"},
    "Seconds an episode": {"seconds": "wall"},
    "Tokens a second": {"tokens_per_second": "all models"},
}


@dataclass(frozen=True)
class Mark:
    """A `Mark` is a vertical line: dashed for a change of course, and dotted for the onset of a finding."""

    episode: int
    kind: Literal["change", "onset"]
    colour: str
    text: str = ""


@dataclass(frozen=True)
class Chart:
    """A `Chart` is what to draw. The report draws it as an SVG, and the viewer with Plotly."""

    title: str
    series: dict[str, Points]  # by label
    marks: Sequence[Mark] = ()
    metrics: Collection[str] = ()  # that the series show
    is_a_share: bool = False  # if so, the viewer's axis runs from 0 to 100%

    def lines(self) -> list[tuple[str, str, Points]]:
        """Return each label with its colour. An empty series uses one up, so a run has the same in every chart."""
        coloured = zip(self.series.items(), cycle(COLOURS))
        return [(label, colour, points) for (label, points), colour in coloured if points]


def charts_of(
    metrics: list[dict[str, Any]], baseline: dict[str, Any], phases: Sequence[str], marks: Sequence[Mark]
) -> list[Chart]:
    """Return the `CHARTS` that the run has figures for, and each named set's own."""
    parts = _reward_parts(metrics, "") or _reward_parts(metrics, "eval_")
    wanted = {"Reward": CHARTS["Reward"]} | _of_tasks(metrics, baseline) | parts | CHARTS
    of_sets = {title: lines for phase in phases if phase != "eval" for title, lines in _of_set(metrics, phase).items()}
    of_sets |= _of_benchmarks(metrics, baseline)
    found = []
    for title, lines in ({"Reward": wanted["Reward"]} | of_sets | wanted).items():
        series = {label: points for name, label in lines.items() if (points := curve(metrics, baseline, name))}
        if series:
            found.append(Chart(title, series, marks, list(lines)))
    return found


def other_charts(run: History, shown: list[Chart]) -> list[Chart]:
    """Return a chart for each metric that is a number, and is in none of the charts `shown`."""
    names = {name for row in run.metrics for name, value in row.items() if isinstance(value, int | float)}
    names -= {"episode", *(name for chart in shown for name in chart.metrics)}
    if run.tasks:  # each task's own page has these
        names = {name for name in names if not OF_ANY_TASK.match(name)}
    marks = marks_of(run)
    return [Chart(name, {name: run.curve(name)}, marks, [name]) for name in sorted(names)]


def overlaid_charts(runs: dict[str, History], scores: dict[str, str]) -> list[Chart]:
    """Return a chart for each metric, with a line for each of the first runs. The metrics in `scores` come first."""
    shown = dict(zip(runs, COLOURS, strict=False))
    marks = [
        replace(mark, colour=colour, text=f"{name}: {mark.text}")
        for name, colour in shown.items()
        for mark in marks_of(runs[name])
    ]
    titles = {
        name: f"{title}: {label}" if len(lines) > 1 else title
        for title, lines in CHARTS.items()
        for name, label in lines.items()
        if not name.startswith("eval_")
    }
    overlaid = [
        Chart(title, {name: runs[name].curve(metric) for name in shown}, marks, [metric])
        for metric, title in (scores | titles | scores).items()
    ]
    return [chart for chart in overlaid if chart.lines()]


def marks_of(run: History) -> list[Mark]:
    """Return a mark for each change, and for each finding but those whose episodes a rollback has replaced."""
    changes = [Mark(change.episode, "change", GREY, change.describe()) for change in run.changes if change.describe()]
    onsets = [
        Mark(finding.onset, "onset", SEVERITIES.get(finding.severity, GREY), f"{finding.severity}, {finding.sign}")
        for finding in run.findings
        if not finding.action
    ]
    return changes + onsets


def _of_set(metrics: list[dict[str, Any]], phase: str) -> dict[str, dict[str, str]]:
    held_out = {
        title: {name.replace("eval", phase, 1): label for name, label in lines.items() if name.startswith("eval_")}
        for title, lines in CHARTS.items()
    }
    own = {"Reward": held_out["Reward"]} | _reward_parts(metrics, f"{phase}_") | held_out
    return {f"{title} on {phase.removeprefix('eval_')}": lines for title, lines in own.items()}


def _of_benchmarks(metrics: list[dict[str, Any]], baseline: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Return a chart for each main score of lm-eval's, since an accuracy and a perplexity share no scale."""
    names = dict.fromkeys(name for row in (baseline, *metrics) for name in row)
    return {
        f"{name.removeprefix(f'eval_{benchmark}_')} on {benchmark}": {name: "held out"}
        for benchmark, scores in benchmark_scores(names, most=3).items()
        for name in scores
    }


def _of_tasks(metrics: list[dict[str, Any]], baseline: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Return a chart of each task's reward, since their scales differ, and one of their shares."""
    trained = tasks_in(metrics)
    charts = {
        f"Reward of {task}": {f"task_{task}_reward_mean": "training", f"eval_task_{task}_reward_mean": "held out"}
        for task in dict.fromkeys([*trained, *tasks_in([baseline, *metrics], "eval")])
    }
    return charts | {"Shares of the tasks": {f"task_{task}_share": task for task in trained}}


def _reward_parts(metrics: list[dict[str, Any]], prefix: str) -> dict[str, dict[str, str]]:
    """Return charts for the parts of a weighted sum, before their weights, `PARTS_A_CHART` at a time."""
    names = dict.fromkeys(name for row in metrics for name in row)
    parts = [(name, match[1]) for name in names if (match := re.fullmatch(rf"{prefix}reward_(.+)_mean", name))]
    pages = [dict(parts[start : start + PARTS_A_CHART]) for start in range(0, len(parts), PARTS_A_CHART)]
    return {"Reward parts" if number == 1 else f"Reward parts {number}": page for number, page in enumerate(pages, 1)}
