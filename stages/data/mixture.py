"""A `Mixture` joins the rows of several tasks. Its batches name each sample's task in the column `task`."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stages.batch import TASK, Batch, Ragged
from stages.data.dataset import Dataset
from stages.data.messages import Content
from stages.data.tokenizer import Tokenizer
from stages.images.spans import IMAGE_SPANS


@dataclass(frozen=True, eq=False)
class Mixture:
    """The rows count through the tasks in the order of their names, whatever their order in the settings."""

    parts: dict[str, Dataset]

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", dict(sorted(self.parts.items())))

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    @cached_property
    def starts(self) -> dict[str, int]:
        """Return the number of each task's first row."""
        return dict(zip(self.parts, np.cumsum([0, *map(len, self.parts.values())]).tolist(), strict=False))

    @property
    def fingerprint(self) -> str:
        return _digest({task: data.fingerprint for task, data in self.parts.items()})

    @property
    def turn_digest(self) -> str:
        return _digest({task: data.turn_digest for task, data in self.parts.items()})

    @property
    def tokenizer(self) -> Tokenizer | None:
        return next(iter(self.parts.values())).tokenizer

    @property
    def forms(self) -> list[Content]:
        return [form for data in self.parts.values() for form in data.forms]

    def batch(self, indices: Sequence[int] | np.ndarray, repeats: int = 1) -> Batch:
        """Return the rows as `Dataset.batch` does."""
        indices, batches = np.asarray(indices), []
        for task, data in self.parts.items():
            own = indices - self.starts[task]
            groups = np.flatnonzero((own >= 0) & (own < len(data)))
            if len(groups):
                part = data.batch(own[groups], repeats)
                batches.append(part.with_columns(group_id=groups[part["group_id"]], **{TASK: (task,) * len(part)}))
        if any(data.images for data in self.parts.values()):
            batches = [Batch({IMAGE_SPANS: Ragged.blank(len(one), np.int64)} | one.columns) for one in batches]
        batch = Batch.concat(batches)
        batch = batch.select(np.argsort(batch["group_id"], kind="stable"))
        is_sampled = next(iter(self.parts.values())).kind == "prompts"
        return batch.with_columns(sample_id=np.arange(len(batch)) if is_sampled else batch["group_id"])


def _digest(by_task: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(by_task).encode()).hexdigest()
