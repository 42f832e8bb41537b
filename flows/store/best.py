"""The model before training competes for `best`, by its evaluation in the run's baseline."""

import math
from typing import Any

from flows.store.directory import RunDirectory


def merit_of(metrics: dict[str, Any], best: str) -> float | None:
    """Return the metric that `workflow.best` names, signed so that higher is better."""
    value = metrics.get(best.removeprefix("-"))
    if value is None or not math.isfinite(value):
        return None
    return float(-value if best.startswith("-") else value)


def no_checkpoint_beats_the_start(directory: RunDirectory, best: str) -> str:
    """Say that the best checkpoint is no better than the model before training. If it is, the text is empty."""
    checkpoint = directory.checkpoints.best()
    rivals = {checkpoint.episode: checkpoint.best_metric} if checkpoint else {}
    return _if_unbeaten(directory, best, rivals, "No checkpoint")


def no_evaluation_beats_the_start(directory: RunDirectory, best: str) -> str:
    """Say that no evaluation was better than the one before training. If one was, the text is empty."""
    rivals = {row["episode"]: merit_of(row, best) for row in directory.metrics.read()}
    return _if_unbeaten(directory, best, rivals, "No evaluation")


def _if_unbeaten(directory: RunDirectory, best: str, rivals: dict[int, float | None], subject: str) -> str:
    start = merit_of(directory.metadata().baseline or {}, best)
    rated = {episode: merit for episode, merit in rivals.items() if merit is not None}
    if start is None or not rated or not directory.checkpoints.is_comparable(0) or max(rated.values()) > start:
        return ""
    episode, sign = max(rated, key=rated.__getitem__), -1 if best.startswith("-") else 1
    return (
        f"{subject} beats the model before training: {best.removeprefix('-')} was {sign * start:.3g} then, and at "
        f"best {sign * rated[episode]:.3g}, in episode {episode}."
    )
