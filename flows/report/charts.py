"""Line charts as SVG, for the HTML report and for Prefect's artifacts."""

import math
import re
from html import escape
from typing import Any

Series = dict[str, list[tuple[float, float]]]
COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea")
WIDTH, HEIGHT = 460, 250
LEFT, RIGHT, TOP, BOTTOM = 58, 16, 38, 36
MOST_POINTS = 1000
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


def charts(metrics: list[dict[str, Any]], baseline: dict[str, Any]) -> dict[str, str]:
    """Those of `CHARTS` that the run has figures for. The evaluation before training is episode 0."""
    rows = [{**baseline, "episode": 0}, *metrics]
    drawn = {}
    for title, lines in ({"Reward": CHARTS["Reward"]} | _reward_parts(metrics) | CHARTS).items():
        series = {
            label: [(row["episode"], row[name]) for row in rows if row.get(name) is not None]
            for name, label in lines.items()
        }
        if any(series.values()):
            drawn[title] = line_chart(title, {label: points for label, points in series.items() if points})
    return drawn


def _reward_parts(metrics: list[dict[str, Any]]) -> dict[str, dict[str, str]]:
    """The parts of a weighted sum, before their weights, on as many charts as the colours need."""
    names = dict.fromkeys(name for row in metrics for name in row)
    parts = [(name, match[1]) for name in names if (match := re.fullmatch(r"(?:eval_)?reward_(.+)_mean", name))]
    trained = [part for part in parts if not part[0].startswith("eval_")] or parts
    pages = [dict(trained[start : start + len(COLOURS)]) for start in range(0, len(trained), len(COLOURS))]
    return {"Reward parts" if number == 1 else f"Reward parts {number}": page for number, page in enumerate(pages, 1)}


def line_chart(title: str, series: Series) -> str:
    xs = [x for points in series.values() for x, _ in points]
    y_ticks = ticks([y for points in series.values() for _, y in points])
    x_low, x_high = min(xs), max(max(xs), min(xs) + 1)

    def across(x: float) -> float:
        return round(LEFT + (x - x_low) / (x_high - x_low) * (WIDTH - LEFT - RIGHT), 1)

    def down(y: float) -> float:
        return round(TOP + (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]) * (HEIGHT - TOP - BOTTOM), 1)

    parts = [text(12, 22, title, 'font-size="14" font-weight="600" fill="#111827"')]
    for y in y_ticks:
        parts.append(f'<path d="M{LEFT} {down(y)}H{WIDTH - RIGHT}" stroke="#e5e7eb"/>')
        parts.append(text(LEFT - 6, down(y) + 4, f"{y:.6g}", 'text-anchor="end"'))
    for x in ticks([x_low, x_high]):
        if x_low <= x <= x_high and x == int(x):
            parts.append(text(across(x), HEIGHT - BOTTOM + 15, f"{x:.0f}", 'text-anchor="middle"'))
    parts.append(text((LEFT + WIDTH - RIGHT) / 2, HEIGHT - 6, "episode", 'text-anchor="middle"'))
    legend_end = WIDTH - RIGHT
    for (label, points), colour in reversed(list(zip(series.items(), COLOURS, strict=False))):
        spots = [(across(x), down(y)) for x, y in points[:: math.ceil(len(points) / MOST_POINTS)]]
        path = " ".join(f"{x},{y}" for x, y in spots)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.8"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in spots if len(spots) <= 40]
        parts.append(text(legend_end, 22, label, f'text-anchor="end" fill="{colour}"'))
        legend_end -= 7 * len(label) + 10
    return svg(WIDTH, HEIGHT, title, parts)


def ticks(values: list[float]) -> list[float]:
    """About five round numbers that span the values."""
    low, high = min(values), max(values)
    if high - low <= 1e-9 * max(abs(low), abs(high)):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 5)
    return [index * step for index in range(math.floor(low / step + 1e-3), math.ceil(high / step - 1e-3) + 1)]


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(content)}</text>'


def svg(width: float, height: float, title: str, parts: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" '
        f'aria-label="{escape(title)}" '
        'font-family="system-ui, sans-serif" font-size="11" fill="#6b7280">'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
    )
