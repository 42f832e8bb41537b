"""These functions say in a few words how a run stands, for the top of the report and of the viewer's pages."""

from flows.report.history import History
from flows.report.terminal import headline


def progress(run: History) -> str:
    done, total = len(run.metrics), run.settings["runtime"]["num_episode"]
    return f"{done} episodes, finished" if run.metadata.finished else f"{done} of {total} episodes"


def headlines(run: History) -> dict[str, str]:
    """Return the main figures before training, at the last evaluation and in the last episode."""
    lines = {"Before training": headline(run.baseline, ", ")}
    if run.baseline and run.metadata.rescaled:
        changed = max(run.metadata.rescaled)
        lines["Before training"] = f"not comparable, since the evaluation changed at episode {changed}"
    evaluated = [row for row in run.metrics if any(name.startswith("eval_") for name in row)]
    if evaluated and evaluated[-1] is not run.metrics[-1]:
        held_out = {name: value for name, value in evaluated[-1].items() if name.startswith("eval_")}
        lines[f"Episode {evaluated[-1]['episode']}"] = headline(held_out, ", ")
    if run.metrics:
        lines["Last episode"] = headline(run.metrics[-1], ", ")
    return {when: figures for when, figures in lines.items() if figures}


def collapse_in_words(run: History) -> str:
    """Return the sentence for a run that is collapsed at its last episode, or else nothing."""
    if run.collapse is None:
        return ""
    state = "ended collapsed" if run.metadata.finished else f"is collapsed at episode {len(run.metrics)}"
    return f"This run {state}: {run.collapse.sign}, since episode {run.collapse.onset}."


def main_score(run: History) -> tuple[str, float | None, float] | None:
    """Return the metric of `workflow.best` or else a training one, its value before training, and its last value."""
    best = run.settings["workflow"].get("best", "").removeprefix("-")
    for name in (best, "reward_mean", "reverse_kl", "policy_loss", "reward_loss"):
        if points := run.curve(name):
            is_comparable = points[-1][0] > 0 and not run.metadata.rescaled
            return name, run.baseline.get(name) if is_comparable else None, points[-1][1]
    return None
