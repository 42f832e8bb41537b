"""This module computes an episode's metrics: what its stages logged, its speed, and how long each slot was idle."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from conf.tasks import metric_prefix
from flows.plan.types import Plan, Slot
from flows.runtime.experience import Experience
from flows.store.journal import Record
from flows.store.rollouts import Sums
from stages.ops.failures import failure_score, is_failure
from stages.stage import Binding

LOOP_METRICS = ("episode", "seconds", "tokens_per_second", "mfu", "idle_share", "slot_idle_share", "pool_idle_share")
# The extras of a reward that say whether the answer is right. Of others, Rota cannot know which way is better.
CORRECTNESS_EXTRAS = ("acc", "accuracy", "correct", "is_correct", "passed", "score", "success")
EarlierScores = Callable[[str], Sequence[float]]


def stage_metrics(experience: Experience, earlier_scores: EarlierScores = lambda task: ()) -> dict[str, float]:
    """Return the round's metrics. Where stages log the same name, one keeps it, and each other puts its own in front.

    `earlier_scores` gives a task's lowest of earlier rounds, which show the reward's scale where this round's do not.
    """
    logged = {stage: _of_stage(experience, stage, earlier_scores) for stage in experience.graph}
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
    """Rank a stage: the trained reward keeps `reward_mean`, and a built-in op keeps its names against a user's."""
    renamed = any(own != column for own, column in stage.writes.items())
    return "score" not in stage.writes.values(), renamed, stage.is_own


def _of_stage(experience: Experience, name: str, earlier_scores: EarlierScores) -> dict[str, float]:
    """Add up the chunks of a stage. The samples that it could not score enter its means here."""
    stage, records = experience.graph[name].stage, experience.records(name)
    sums, column = summed(records), stage.writes.get("score", "")
    scored = [record for record in records if isinstance(record.outcome.batch.columns.get(column), np.ndarray)]
    scores = np.concatenate([record.outcome.batch[column] for record in scored] or [np.zeros(0)])
    rows = np.concatenate([record.rows for record in scored] or [np.zeros(0, int)])
    tasks = {task: np.isin(rows, own) for task, own in experience.data.task_rows().items()}
    for task, is_own in {"": np.ones(len(rows), bool), **tasks}.items():
        earlier = earlier_scores(task) if column == "score" else ()
        _count_failures(sums, metric_prefix(task), stage, scores[is_own], earlier)
    return {metric: _value(total, count) for metric, (total, count) in sums.items()}


def _count_failures(sums: Sums, prefix: str, stage: Binding, scores: np.ndarray, earlier: Sequence[float]) -> None:
    """Add the failures among `scores` to the means in `sums` that begin with `prefix`, and note the lowest score."""

    def add(metric: str, failures: float, each: float) -> None:
        total, count = sums[metric]
        if failures and count is not None and np.isfinite(each):
            sums[metric] = total + failures * each, count + failures

    if {f"{prefix}reward_mean", f"{prefix}reward_failures"} <= sums.keys():
        add(f"{prefix}reward_mean", sums[f"{prefix}reward_failures"][0], failure_score(np.append(scores, earlier)))
        if np.isfinite(scores).any():
            sums[f"{prefix}reward_min"] = float(scores[np.isfinite(scores)].min()), 1
    for metric in sums.keys() & {f"{prefix}{stage.model}_{extra}" for extra in CORRECTNESS_EXTRAS}:
        add(metric, float(is_failure(scores).sum()), failure_score(np.array([_value(*sums[metric])])))


def summed(records: list[Record]) -> Sums:
    sums: Sums = {}
    for record in records:
        for name, (total, count) in record.outcome.metrics.items():
            before, seen = sums.get(name, (0.0, 0.0))
            sums[name] = before + total, None if count is None else (seen or 0.0) + count
    return sums


def _value(total: float, count: float | None) -> float:
    if count is None:
        return int(total) if total.is_integer() else total
    return total / count if count else float("nan")


def throughput(plan: Plan, steps: list[dict[str, Any]], seconds: float, slot_flops: float | None) -> dict[str, Any]:
    computing: dict[Slot, list[tuple[float, float]]] = {}
    tokens = flops = 0.0
    for step in steps:
        if step["kind"] != "run" or not step["model"]:
            continue
        placed = plan.models[step["model"]]
        for rank in step["ranks"] if placed.slots else ():
            spans = computing.setdefault((placed.pool, placed.slots[rank["rank"]]), [])
            spans.append((step["start"], min(step["end"], step["start"] + rank["seconds"] - rank["wait_s"])))
            flops += rank["flops"]
            tokens += rank["tokens"] if rank["rank"] % placed.spec.replica_size == 0 else 0
    idle = {
        name: [
            round(1 - sum(end - start for start, end in computing.get((name, slot), ())) / seconds, 4)
            for slot in range(pool.size)
        ]
        for name, pool in plan.placement.pools.items()
        if pool.size
    }
    slots = max(plan.placement.total_gpus, 1)
    by_pool = {"pool_idle_share": {name: round(fmean(shares), 4) for name, shares in idle.items()}}
    return {
        "tokens_per_second": tokens / seconds,
        "mfu": flops / (seconds * slots * slot_flops) if slot_flops else None,
        "idle_share": sum(map(sum, idle.values())) / slots,
        "slot_idle_share": idle,
        **(by_pool if plan.rounds else {}),
    }
