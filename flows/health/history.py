"""A `History` is all that the signs know of a run: its stored metrics, and the settings that say how to read them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np

from conf.keys import with_settings
from conf.schema import Config
from conf.steering import Topic, topic_of
from conf.tasks import task_settings
from flows.store.metadata import Metadata
from flows.store.task_metrics import of_task

Row = dict[str, Any]  # a line of metrics.jsonl
Scale = Literal["fixed", "sampling", "reward", "loss"]
RESCALED_BY: dict[Scale, set[Topic]] = {  # the settings whose change makes a metric mean something else
    "fixed": set(),
    "sampling": {"sampling", "data"},
    "reward": {"sampling", "data", "rewards", "evaluation"},
    "loss": {"sampling", "data", "algorithm", "evaluation"},
}
PROMPTS_FOR_A_SIGN = 16  # fewer may all be hard, or all have one answer, by chance


class Curve(NamedTuple):
    episodes: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class History:
    rows: Sequence[Row]
    config: Config
    metadata: Metadata

    def by_task(self) -> dict[str, "History"]:
        """Return for each task the history of a run that has only that task, with its part of each episode."""
        histories, group = {}, self.config.workflow.samples_per_prompt
        for task, alone in task_settings(self.config).items():
            rows = [of_task(row, task) for row in self.rows]
            share = fmean([row["share"] for row in rows if row.get("share")] or [1])
            samples = max(round(share * self.config.runtime.sample_per_episode), group)
            metadata = replace(self.metadata, baseline=of_task(self.metadata.baseline or {}, task))
            histories[task] = History(rows, with_settings(alone, {"runtime.sample_per_episode": samples}), metadata)
        return histories

    def curve(self, metric: str | Callable[[Row], float | None], scale: Scale = "fixed") -> Curve:
        """Return the episodes that have `metric`, since its scale last changed. Episode 0 is the baseline."""
        read = (lambda row: row.get(metric)) if isinstance(metric, str) else metric
        rows = [{**(self.metadata.baseline or {}), "episode": 0}, *self.rows][self._since(scale) :]
        points = [(row["episode"], value) for row in rows if isinstance(value := read(row), int | float)]
        return Curve(np.array([one for one, _ in points], int), np.array([value for _, value in points], float))

    def episodes_for_a_sign(self, at_least: int) -> int:
        """Return how many episodes in a row have enough prompts for a sign that depends on the prompts."""
        prompts = self.config.runtime.sample_per_episode // self.config.workflow.samples_per_prompt
        return max(at_least, math.ceil(PROMPTS_FOR_A_SIGN / prompts))

    def held_out_phases(self) -> list[str]:
        return ["eval", *(f"eval_{name}" for name in self.config.runtime.sets_of_rows)]

    def lower_rate(self) -> str:
        """Return the override that gives the trainer that the run exports a lower learning rate."""
        workflow = self.config.workflow
        # Where no model takes a trainer's weights, the update is the last stage that has a model.
        last_first = [stage.model for stage in reversed(workflow.stages.values()) if stage.model]
        name = workflow.export or next(iter([*workflow.sync.values(), *last_first]), None)
        name = workflow.sync.get(str(name), name)
        if name not in self.config.models:
            return "a lower models.NAME.optimizer.lr"
        return f"models.{name}.optimizer.lr={self.config.models[name].optimizer.lr * self.config.health.lr_factor:.3g}"

    def _since(self, scale: Scale) -> int:
        """Return the episode of the last change that rescales. Any edited file or changed data may."""
        topics = RESCALED_BY[scale]
        starts = [
            change.episode
            for change in self.metadata.changes
            if topics and (change.notes or topics & {topic_of(key) for key in change.settings if key != "runtime.seed"})
        ]
        return max((start for start in starts if start <= len(self.rows)), default=0)
