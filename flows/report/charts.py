"""Which curves the HTML report and Prefect's artifacts show."""

import re
from collections.abc import Container
from typing import Any

PARTS_A_CHART = 4
# From a chart's title to its lines: metrics, and what the legend calls them.
CHARTS = {
    "Reward": {"reward_mean": "training", "eval_reward_mean": "held out"},
    "KL to the reference": {"kl": "nats a response"},
    "Accuracy": {"accuracy": "training", "eval_accuracy": "held out"},
    "Loss": {"policy_loss": "policy", "value_loss": "critic", "reward_loss": "reward model", "eval_loss": "held out"},
    "Response length": {"response_length": "training", "eval_response_length": "held out"},
    "Entropy": {"entropy": "nats a token"},
    "Gradient norm": {"policy_grad_norm": "policy", "value_grad_norm": "critic", "reward_grad_norm": "reward model"},
    "Log-probability gap": {"logprob_gap": "sampler to trainer"},
    "Seconds an episode": {"seconds": "wall"},
    "Tokens a second": {"tokens_per_second": "all models"},
}


def charts(
    metrics: list[dict[str, Any]], baseline: dict[str, Any], only: Container[str] | None = None
) -> dict[str, str]:
    """Those of `CHARTS` that the run has figures for. The evaluation before training is episode 0."""
    from flows.report.line_chart import line_chart

    rows = [{**baseline, "episode": 0}, *metrics]
    drawn = {}
    for title, lines in ({"Reward": CHARTS["Reward"]} | _reward_parts(metrics) | CHARTS).items():
        series = {
            label: [(row["episode"], row[name]) for row in rows if row.get(name) is not None]
            for name, label in lines.items()
        }
        if any(series.values()) and (only is None or title in only):
            drawn[title] = line_chart(title, {label: points for label, points in series.items() if points})
    return drawn


def _reward_parts(metrics: list[dict[str, Any]]) -> dict[str, dict[str, str]]:
    """The parts of a weighted sum, before their weights, `PARTS_A_CHART` at a time."""
    names = dict.fromkeys(name for row in metrics for name in row)
    parts = [(name, match[1]) for name in names if (match := re.fullmatch(r"(?:eval_)?reward_(.+)_mean", name))]
    trained = [part for part in parts if not part[0].startswith("eval_")] or parts
    pages = [dict(trained[start : start + PARTS_A_CHART]) for start in range(0, len(trained), PARTS_A_CHART)]
    return {"Reward parts" if number == 1 else f"Reward parts {number}": page for number, page in enumerate(pages, 1)}
