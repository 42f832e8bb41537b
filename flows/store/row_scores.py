"""`scores/` holds what each held-out row gave to an evaluation's metrics, so that runs compare row by row."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from flows.store import checksums, durable
from stages.batch import TASK, Batch, Ragged
from stages.estimators import row_sums

Totals = tuple[np.ndarray, np.ndarray]  # for each row of a batch, a sum and the count that it is over
RowKey = tuple[str, str]  # digests of a row's prompt and of its other columns
RowScores = dict[RowKey, tuple[float, float]]  # one metric's sum and count


def scores_file(run_path: Path, phase: str, episode: int) -> Path:
    return run_path / "scores" / f"{phase}-{episode:06d}.json"


def write_row_scores(run_path: Path, phase: str, episode: int, batch: Batch) -> None:
    groups = batch.groups()
    totals = score_totals(batch) | token_totals(batch)
    metrics = {
        name: [[float(sums[rows].sum()), float(counts[rows].sum())] for rows in groups]
        for name, (sums, counts) in totals.items()
    }
    content = {"rows": [row_key(batch, rows) for rows in groups], "metrics": durable.finite(metrics)}
    if batch.task_rows():
        content["tasks"] = [batch[TASK][rows[0]] for rows in groups]
    checksums.write_json(scores_file(run_path, phase, episode), content)


def read_row_scores(run_path: Path, phase: str, episode: int, metric: str, task: str = "") -> RowScores:
    """Return one metric's scores, or none if the file is missing or damaged, or the metric is no mean over rows."""
    try:
        stored = checksums.read_json(scores_file(run_path, phase, episode))
    except checksums.Damaged:
        return {}
    keys = [(prompt, columns) for prompt, columns in stored.get("rows", ())]
    rows = zip(keys, stored.get("metrics", {}).get(metric, ()), strict=False)
    return added_up(compress(rows, (one == task for one in stored.get("tasks", ()))) if task else rows)


def added_up(rows: Iterable[tuple[RowKey, Sequence[Any]]]) -> RowScores:
    """Add up equal rows, and leave out those with no value."""
    scores: RowScores = {}
    for key, (total, count) in rows:
        if count and total is not None:
            before = scores.get(key, (0.0, 0.0))
            scores[key] = before[0] + total, before[1] + count
    return scores


def row_key(batch: Batch, rows: np.ndarray) -> RowKey:
    """Return a key that outlasts another system message or chat template. A given response is a part of it."""
    prompt = batch["prompt"][rows[-1]]
    texts = [prompt] if isinstance(prompt, str) else [one["content"] for one in prompt if one["role"] != "system"]
    if "response" in batch and "finish_reason" not in batch:
        given = rows if "chosen" in batch else rows[-1:]
        texts += [batch["response"][row] for row in given]
    return _digest(texts), _digest(batch["row"][rows[0]]) if "row" in batch else ""


def token_totals(batch: Batch) -> dict[str, Totals]:
    ragged = {name: column for name, column in batch.columns.items() if isinstance(column, Ragged)}
    if (mask := ragged.get("loss_mask")) is None:
        return {}
    tokens = {name: column for name, column in ragged.items() if np.array_equal(column.lengths, mask.lengths)}
    per_token = {}
    if "logprobs" in tokens and "chosen" not in batch:
        per_token["loss"] = -tokens["logprobs"].values
    if {"sampler_logprobs", "teacher_logprobs"} <= tokens.keys():
        per_token["reverse_kl"] = tokens["sampler_logprobs"].values - tokens["teacher_logprobs"].values
    return {name: (row_sums(mask.like(values), mask), row_sums(mask, mask)) for name, values in per_token.items()}


def score_totals(batch: Batch) -> dict[str, Totals]:
    numbers = {name: column for name, column in batch.columns.items() if isinstance(column, np.ndarray)}
    values = {
        f"reward{name.removeprefix('score')}_mean": column.astype(float)
        for name, column in numbers.items()
        if name.startswith("score") and column.ndim == 1
    }
    if "chosen" in numbers and "reward_mean" in values:
        scores, values["accuracy"] = values["reward_mean"], np.full(len(batch), np.nan)
        for rows in (rows for rows in batch.groups() if len(rows) == 2):
            chosen, rejected = rows if numbers["chosen"][rows[0]] else rows[::-1]
            values["accuracy"][chosen] = np.nan_to_num((np.sign(scores[chosen] - scores[rejected]) + 1) / 2)
    return {name: (np.where(np.isfinite(column), column, 0), np.isfinite(column)) for name, column in values.items()}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
