"""Holds what a reward takes from the rows against the data, before launch."""

from collections.abc import Iterable, Iterator
from typing import Any

from conf.errors import Refusal
from conf.schema import ModelConfig
from stages.rewards import judging
from stages.rewards.functions import load_reward
from stages.rewards.samples import has_column

MOST_LISTED = 40


def check_columns(name: str, settings: ModelConfig, rows: Iterable[dict[str, Any]], source: str) -> Iterator[str]:
    """Refuses a reward that needs a column which no row has, and gives a warning for one that can do without."""
    lacking = load_reward(settings).needs() if settings.function else judging.needs(settings.judge)
    seen: dict[str, None] = {}
    for row in rows:
        lacking = [need for need in lacking if not any(has_column(row, column) for column in need.columns)]
        if not lacking:
            return
        seen |= dict.fromkeys(row)
    for need in lacking:
        wanted = " or ".join(map(repr, need.columns))
        found = ", ".join(map(repr, list(seen)[:MOST_LISTED])) or "none"
        fix = need.fix.replace(" call.", f" models.{name}.call.")
        problem = (
            f"models.{name}: nothing fills {need.what}, since {source} has no column {wanted}. "
            f"Its columns beside the prompt: {found}.\n{fix}"
        )
        if need.required:
            raise Refusal(problem)
        yield problem
