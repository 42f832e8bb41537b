"""This module chooses the curves that the HTML report and Prefect's artifacts show."""

import re
from collections.abc import Container, Sequence
from typing import Any

from flows.report.history import History, curve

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
    "Rounds an episode": {"rounds": "sampling"},
    "Seconds an episode": {"seconds": "wall"},
    "Tokens a second": {"tokens_per_second": "all models"},
}


def charts(
    metrics: list[dict[str, Any]],
    baseline: dict[str, Any],
    only: Container[str] | None = None,
    phases: Sequence[str] = (),
    changes: Sequence[int] = (),
) -> dict[str, str]:
    """Draw the `CHARTS` that the run has figures for, and each named set's own. `changes` are episodes to mark."""
    from flows.report.line_chart import GREY, line_chart

    parts = _reward_parts(metrics, "") or _reward_parts(metrics, "eval_")
    wanted = {"Reward": CHARTS["Reward"]} | parts | CHARTS
    of_sets = {title: lines for phase in phases if phase != "eval" for title, lines in _of_set(metrics, phase).items()}
    drawn = {}
    for title, lines in ({"Reward": wanted["Reward"]} | of_sets | wanted).items():
        series = {label: points for name, label in lines.items() if (points := curve(metrics, baseline, name))}
        if series and (only is None or title in only):
            drawn[title] = line_chart(title, series, [(episode, GREY) for episode in changes])
    return drawn


def overlaid_charts(runs: dict[str, History], scores: dict[str, str]) -> dict[str, str]:
    """Draw a chart for each metric, with a line for each of the first runs. The metrics in `scores` come first."""
    from flows.report.line_chart import COLOURS, line_chart

    shown = dict(zip(runs, COLOURS, strict=False))
    marks = [(episode, colour) for name, colour in shown.items() for episode in runs[name].change_episodes()]
    titles = {
        name: f"{title}: {label}" if len(lines) > 1 else title
        for title, lines in CHARTS.items()
        for name, label in lines.items()
        if not name.startswith("eval_")
    }
    drawn = {}
    for metric, title in (scores | titles | scores).items():
        series = {name: runs[name].curve(metric) for name in shown}
        if any(series.values()):
            drawn[title] = line_chart(title, series, marks)
    return drawn


def _of_set(metrics: list[dict[str, Any]], phase: str) -> dict[str, dict[str, str]]:
    held_out = {
        title: {name.replace("eval", phase, 1): label for name, label in lines.items() if name.startswith("eval_")}
        for title, lines in CHARTS.items()
    }
    own = {"Reward": held_out["Reward"]} | _reward_parts(metrics, f"{phase}_") | held_out
    return {f"{title} on {phase.removeprefix('eval_')}": lines for title, lines in own.items()}


def _reward_parts(metrics: list[dict[str, Any]], prefix: str) -> dict[str, dict[str, str]]:
    """Return charts for the parts of a weighted sum, before their weights, `PARTS_A_CHART` at a time."""
    names = dict.fromkeys(name for row in metrics for name in row)
    parts = [(name, match[1]) for name in names if (match := re.fullmatch(rf"{prefix}reward_(.+)_mean", name))]
    pages = [dict(parts[start : start + PARTS_A_CHART]) for start in range(0, len(parts), PARTS_A_CHART)]
    return {"Reward parts" if number == 1 else f"Reward parts {number}": page for number, page in enumerate(pages, 1)}
