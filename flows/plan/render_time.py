"""This module writes a plan's predicted time in words and as JSON."""

from typing import Any

from flows.plan.types import Plan, TimeEstimate


def duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 600:
        return f"{seconds / 60:.0f} min"
    decimals = (seconds < 100) + (seconds < 1)
    return f"{seconds:.{decimals}f} s"


def hours(timing: TimeEstimate) -> float | None:
    return timing.episodes and timing.episodes * timing.episode / 3600


def gpu_hours(plan: Plan) -> float | None:
    run = hours(plan.timing) if plan.timing else None
    return run and run * plan.placement.total_gpus


def time_json(plan: Plan, timing: TimeEstimate) -> dict[str, Any]:
    return {
        "range": [timing.low, timing.high],
        "episodes": timing.episodes,
        "hours": hours(timing),
        "gpu_hours": gpu_hours(plan),
        "idle_share": timing.idle,
        "bottleneck": timing.bottleneck,
        "warnings": deadline_warnings(plan),
        "profile": timing.profile,
        "calibrated_on": timing.calibrated_on,
        "prompt_tokens": timing.prompt_tokens,
        "response_tokens": timing.response_tokens,
        "assumed": timing.assumed,
        "left_out": timing.left_out,
    }


def time_rows(plan: Plan, timing: TimeEstimate) -> list[list[str]]:
    rows = [["an episode", f"{duration(timing.episode)}, between {duration(timing.low)} and {duration(timing.high)}"]]
    if timing.episodes:
        total = _run_time(plan, timing)
        rows.append(["the run", f"{total} for {timing.episodes:,} episode{'s' if timing.episodes > 1 else ''}"])
    else:
        rows.append(["the run", "as many episodes as runtime.num_data_epochs takes, which the data decides"])
    if timing.idle:
        rows.append(["idle", ", ".join(f"{pool} {share:.0%}" for pool, share in timing.idle.items())])
    step, seconds = timing.bottleneck, timing.seconds(timing.bottleneck)
    causes = sorted(timing.steps[step].items(), key=lambda cause: -cause[1])
    shares = ", ".join(f"{cause} {amount / seconds:.0%}" for cause, amount in causes if amount >= seconds / 20)
    rows.append(["bottleneck", f"{_label(plan, step)}, {duration(seconds)}: {shares}"])
    rows += [["warning", warning] for warning in deadline_warnings(plan)]
    rows += [["" if index else "rests on", line] for index, line in enumerate(_grounds(plan, timing))]
    return [*rows, ["leaves out", ", ".join(timing.left_out)]]


def _run_time(plan: Plan, timing: TimeEstimate) -> str:
    run_hours = hours(timing) or 0
    seconds = run_hours * 3600
    if seconds < 600:  # in hours it would round to little or nothing
        return duration(seconds)
    unit = "GPU-hours" if plan.hardware.device == "cuda" else "slot-hours"
    return f"{run_hours:,.2f} hours and {gpu_hours(plan):,.1f} {unit}"


def deadline_warnings(plan: Plan, only_expected: bool = False) -> list[str]:
    """Return a warning for each step that passes its deadline as predicted, or at the upper end of the range."""
    timing, warnings = plan.timing, []
    for step in timing.steps if timing else ():
        assert timing
        seconds = timing.seconds(step)
        upper = seconds * timing.high / timing.episode
        if (seconds if only_expected else upper) > timing.deadline:
            warnings.append(
                f"Step '{_label(plan, step)}' {'would' if seconds > timing.deadline else 'may'} pass its deadline: it "
                f"takes {duration(seconds)}, and up to {duration(upper)}. Raise runtime.step_timeout_s from "
                f"{timing.deadline:g} to {2 * upper:.0f}."
            )
    return warnings


def _grounds(plan: Plan, timing: TimeEstimate) -> list[str]:
    on_gpus = plan.hardware.device == "cuda"
    profile = f"the profile {timing.profile} (cluster.gpu)" if on_gpus else f"{timing.profile} for each slot"
    uncalibrated = f"{', which no GPU run has confirmed' if on_gpus else ''}. plan.calibrate_from fits it to a run"
    rates = profile + (f", fitted to {timing.calibrated_on}" if timing.calibrated_on else uncalibrated)
    lengths = f"prompts of {timing.prompt_tokens:,.0f} tokens and responses of {timing.response_tokens:,.0f}"
    lengths += f", the longest {timing.longest_response:,.0f}"
    return [rates, lengths + (f". Guessed: set {' and '.join(timing.assumed)}" if timing.assumed else "")]


def _label(plan: Plan, step_id: str) -> str:
    return next(step.label for step in plan.episode if step.id == step_id)
