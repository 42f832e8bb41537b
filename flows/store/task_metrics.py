"""These functions read one task's part of a line of `metrics.jsonl`, as if the run had only that task."""

import re
from typing import Any

from conf.tasks import metric_prefix

SHARE = re.compile(r"task_(\w+)_share")  # every task that an episode has trained on logs one
OF_ANY_TASK = re.compile(r"(eval_(\w+?_)??)?task_")


def of_task(row: dict[str, Any], task: str) -> dict[str, Any]:
    """Return the task's metrics under the names that the whole run has for them."""
    prefix = metric_prefix(task)
    own: dict[str, Any] = {name: row[name] for name in ("episode", "seconds") if name in row}
    for name, value in row.items():
        before, found, after = name.partition(prefix)
        # The whole run has the metric too. That tells the task `math` from `math_hard`.
        is_a_metric = before + after in row or after == "share"
        if found and is_a_metric and (not before or before.startswith("eval_")):
            own[before + after] = value
    return own


def tasks_in(rows: list[dict[str, Any]], phase: str = "train") -> list[str]:
    """Return the tasks that have samples of `phase` in any of `rows`."""
    pattern = SHARE if phase == "train" else re.compile(rf"{phase}_task_(\w+)_(?:response_tokens|loss|margin)")
    names = dict.fromkeys(name for row in rows for name in row)
    return sorted({found[1] for name in names if (found := pattern.fullmatch(name))})
