"""The plan's seconds beside the measured ones."""

from statistics import fmean, median

from flows.analysis.predictions import measured_steps, steady_episodes
from flows.analysis.times import Record


def predicted_and_measured(plan: Record, metrics: list[Record], steps: list[Record]) -> list[dict[str, str]]:
    """The episode, then each of its steps. None for a plan that was stored without times."""
    episodes = steady_episodes(metrics, steps)
    if not (plan.get("seconds_per_episode") and episodes):
        return []
    measured = measured_steps(episodes)
    rows = [_row("an episode", plan["seconds_per_episode"], median(row["seconds"] for row, _ in episodes))]
    return rows + [
        _row(one["id"], one["seconds"], measured[one["id"]]) for one in plan["steps"] if one["id"] in measured
    ]


def what_it_assumed(plan: Record, metrics: list[Record]) -> str:
    time = plan.get("time")
    if not time:
        return ""
    rates = f"rates fitted to {time['calibrated_on']}" if time["calibrated_on"] else f"the profile '{time['profile']}'"
    lengths = [row["response_length"] for row in metrics if row.get("response_length")]
    actual = f" They had {fmean(lengths):,.0f}." if lengths else ""
    return (
        f"The prediction took {rates}, prompts of {time['prompt_tokens']:,.0f} tokens and responses of "
        f"{time['response_tokens']:,.0f}.{actual} For a closer one, give this run as plan.calibrate_from."
    )


def _row(name: str, predicted: float, measured: float) -> dict[str, str]:
    error = f"{predicted / measured - 1:+.0%}" if measured >= 0.005 else ""
    return {"step": name, "predicted s": f"{predicted:.2f}", "measured s": f"{measured:.2f}", "error": error}
