"""Holds a reward against the data's columns and its own settings, before launch."""

from collections.abc import Iterable, Iterator
from typing import Any

from conf.errors import Refusal
from conf.schema import ModelConfig
from conf.schema.reward import CallConfig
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


def idle_settings(name: str, settings: ModelConfig) -> Iterator[str]:
    """A warning for each that this kind of function has no use for."""
    if not settings.function:
        return
    reward, call, default = load_reward(settings), settings.call, CallConfig()
    if call.batch_size != default.batch_size and not reward.batched:
        yield f"models.{name}.call.batch_size has no effect: the function takes one sample at a time."
    if call.concurrency != default.concurrency and reward.runs == "in_turn":
        yield f"models.{name}.call.concurrency has no effect: the function is not async. Raise its num_cpu instead."
