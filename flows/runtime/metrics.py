"""A round's metrics, from what its stages logged. Chunks of one stage add up; two stages never do."""

from flows.runtime.experience import Experience
from flows.store.journal import Record
from stages.stage import Binding

LOOP_METRICS = ("episode", "seconds", "tokens_per_second", "mfu", "idle_share", "slot_idle_share", "pool_idle_share")


def stage_metrics(experience: Experience) -> dict[str, float]:
    """Where stages log the same name, one keeps it, and each other has its own name put in front."""
    logged = {stage: _added_up(experience.records(stage)) for stage in experience.graph}
    keeper: dict[str, str | None] = dict.fromkeys(LOOP_METRICS)
    for stage in sorted(logged, key=lambda stage: _precedence(experience.graph[stage].stage)):
        for name in logged[stage]:
            keeper.setdefault(name, stage)
    metrics = {}
    for stage, values in logged.items():
        for name, value in values.items():
            while keeper.setdefault(name, stage) != stage or name in metrics:
                name = f"{stage}_{name}"
            metrics[name] = value
    return metrics


def _precedence(stage: Binding) -> tuple[bool, bool, bool]:
    """The reward that is trained on keeps `reward_mean`, and a built-in op keeps its names against a user's."""
    renamed = any(own != column for own, column in stage.writes.items())
    return "score" not in stage.writes.values(), renamed, ":" in stage.op


def _added_up(records: list[Record]) -> dict[str, float]:
    return {name: _value(total, count) for name, (total, count) in summed(records).items()}


def summed(records: list[Record]) -> dict[str, tuple[float, float | None]]:
    sums: dict[str, tuple[float, float | None]] = {}
    for record in records:
        for name, (total, count) in record.outcome.metrics.items():
            before, seen = sums.get(name, (0.0, 0.0))
            sums[name] = before + total, None if count is None else (seen or 0.0) + count
    return sums


def _value(total: float, count: float | None) -> float:
    if count is None:
        return int(total) if total.is_integer() else total
    return total / count if count else float("nan")
