"""What rewards said of each sample beside its score, for `samples/`."""

from typing import Any

from flows.runtime.experience import Experience
from stages.batch import Batch
from stages.ops.reward import Extras


def with_extras(experience: Experience) -> Batch:
    """Every column of the round. If there are extras, they are one more, by the reward that gave them."""
    extras: list[dict[str, Extras]] = [{} for _ in experience.all_rows]
    for name, of_stage in _by_stage(experience).items():
        for row, given in enumerate(of_stage):
            if given:
                extras[row][str(experience.graph[name].stage.model)] = given
    batch = experience.everything()
    return batch.with_columns(extras=tuple(extras)) if any(extras) else batch


def extras_column(stage: str) -> str:
    return f"extras of {stage}"


def extras_as_columns(experience: Experience) -> dict[str, tuple[Extras, ...]]:
    """So that they stay with their samples from a round to the episode that takes them."""
    return {extras_column(name): tuple(extras) for name, extras in _by_stage(experience).items()}


def extras_state(batch: Batch, stage: str) -> dict[str, Any]:
    """The way back: as the stage's record holds them."""
    return {"extras": list(batch[extras_column(stage)])} if extras_column(stage) in batch else {}


def _by_stage(experience: Experience) -> dict[str, list[Extras]]:
    extras: dict[str, list[Extras]] = {}
    for name in (name for name, node in experience.graph.items() if node.stage.role == "reward"):
        extras[name] = [{} for _ in experience.all_rows]
        for record in experience.records(name):
            for row, given in zip(record.rows, record.outcome.state.get("extras", ()), strict=False):
                extras[name][row] = given
    return extras
