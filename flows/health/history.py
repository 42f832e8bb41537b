"""A `History` is all that the signs know of a run: its stored metrics, and the settings that say how to read them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from conf.schema import Config
from conf.steering import topic_of
from flows.store.metadata import Metadata

Row = dict[str, Any]  # a line of metrics.jsonl
Scale = Literal["fixed", "sampling", "reward"]  # the settings whose change makes a metric mean something else
PROMPTS_FOR_A_SIGN = 16  # fewer may all be hard, or all have one answer, by chance


class Curve(NamedTuple):
    episodes: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class History:
    rows: Sequence[Row]
    config: Config
    metadata: Metadata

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
        return ["eval", *(f"eval_{name}" for name in self.config.runtime.eval_sets)]

    def lower_rate(self, model: str | None = None) -> str:
        """Return the override that gives `model`, or else the trainer that the run exports, a lower learning rate."""
        workflow = self.config.workflow
        updated = [stage.model for name, stage in workflow.stages.items() if "update" in f"{name} {stage.op}"]
        name = model or workflow.export or next(iter([*workflow.sync.values(), *updated]), None)
        name = workflow.sync.get(str(name), name)
        if name not in self.config.models:
            return "a lower models.NAME.optimizer.lr"
        return f"models.{name}.optimizer.lr={self.config.models[name].optimizer.lr * self.config.health.lr_factor:.3g}"

    def _since(self, scale: Scale) -> int:
        starts = [0]
        for change in self.metadata.changes if scale != "fixed" else ():
            has_other_rows = any("data_path holds" in note and "eval" not in note for note in change.notes)
            keys = change.settings.keys() - {"runtime.seed"}
            if has_other_rows or any(topic_of(key) in ("sampling", "data") for key in keys):
                starts.append(change.episode)
        if scale == "reward":
            starts += self.metadata.rescaled
        return max(start for start in starts if start <= len(self.rows))
