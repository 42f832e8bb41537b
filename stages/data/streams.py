"""A stream gives the training prompts in their order. With tasks or a curriculum, that order depends on the past."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from conf.schema import Config, DataConfig
from conf.tasks import metric_prefix, shares_at
from stages.batch import Batch
from stages.data.curriculum import Curriculum
from stages.data.dataset import Dataset
from stages.data.mixture import Mixture
from stages.seeds import derive_seed

DATA_ROW = "data_row"  # the column that has each sample's row in the training data, if a `Draws` gave the prompts


def order_of_pass(size: int, seed: int, shuffle: bool, number: int) -> np.ndarray:
    if not shuffle:
        return np.arange(size)
    # RandomState's stream is frozen across NumPy releases, so the order survives an upgrade.
    return np.random.RandomState(derive_seed(seed, "order", number) % 2**32).permutation(size)


def rows_at(positions: np.ndarray, size: int, seed: int, shuffle: bool) -> np.ndarray:
    """Return the rows at `positions`. With 100 rows, positions 0 to 99 are the first pass over them."""
    passes, rows = np.divmod(positions, size)
    for number in np.unique(passes):
        rows[passes == number] = order_of_pass(size, seed, shuffle, int(number))[rows[passes == number]]
    return rows


@dataclass(frozen=True)
class PromptStream:
    """A `PromptStream` presents the training data as one endless sequence of prompts.

    The row at a position follows from `seed` alone, so a position is all that a checkpoint needs to hold.
    """

    data: Dataset
    seed: int
    shuffle: bool
    # A fork that leaves its parent's waiting groups out first takes their prompts, each in place of a position.
    substitutes: dict[int, int] = field(default_factory=dict)

    def batch(self, positions: range, samples_per_prompt: int) -> Batch:
        """Return the prompts at `positions`. A row's `group_id` is its prompt's index among them."""
        return self.data.batch(self.rows(positions), samples_per_prompt)

    def rows(self, positions: range) -> np.ndarray:
        places = np.array([self.substitutes.get(one, one) for one in positions])
        return rows_at(places, len(self.data), self.seed, self.shuffle)

    def observe(self, batch: Batch) -> None:
        """Take note of how the groups in `batch` have scored, which changes nothing here."""


class _TaskStream:
    """A `_TaskStream` passes over one task's rows, again and again."""

    def __init__(self, size: int, start: int, seed: int, settings: DataConfig, state: dict[str, Any]) -> None:
        self.size, self.start, self.seed, self._shuffle = size, start, seed, settings.shuffle
        self._fingerprint: str = state["data"]
        self.position: int = state["position"]
        self.owed: float = state.get("owed", 0.0)  # the prompts that its share has earned it, less those taken
        self.curriculum = None
        if settings.curriculum != "none":
            self.curriculum = Curriculum(size, settings.curriculum_revisit, state.get("curriculum"))

    def take(self, count: int) -> list[int]:
        if self.curriculum:
            order_of = partial(order_of_pass, self.size, self.seed, self._shuffle)
            rows, self.position = self.curriculum.take(self.position, count, order_of)
        else:
            rows = rows_at(self.position + np.arange(count), self.size, self.seed, self._shuffle).tolist()
            self.position += count
        return [self.start + row for row in rows]

    def among(self, rows: list[int]) -> list[int]:
        """Return this task's part of the mixture's `rows`, as rows of its own data."""
        return [row - self.start for row in rows if 0 <= row - self.start < self.size]

    def state(self) -> dict[str, Any]:
        stored = {"curriculum": self.curriculum.state()} if self.curriculum else {}
        return {"data": self._fingerprint, "position": self.position, "owed": self.owed, **stored}


class Draws:
    """`Draws` picks one episode's prompts by the tasks' shares and curricula, and goes on from an earlier `state`.

    A task whose rows are new to `state` begins at its start. A run without tasks then begins at `position`.
    """

    def __init__(
        self, data: Dataset | Mixture, config: Config, episode: int, state: dict[str, Any] | None, position: int = 0
    ) -> None:
        self._data, self._config = data, config
        parts, starts = (data.parts, data.starts) if isinstance(data, Mixture) else ({"": data}, {"": 0})
        stored = state["tasks"] if state else {}
        self._tasks, settings = {}, config.by_task
        self.waiting: list[int] = []  # the rows of the groups that are sampled, and wait for an episode
        self._again: list[int] = []  # the rows whose samples a fork has left out
        for task, rows in parts.items():
            seed = derive_seed(config.runtime.seed, "task", task) if task else config.runtime.seed
            own = stored.get(task, {})
            if own.get("data") != rows.fingerprint:
                own = {"data": rows.fingerprint, "position": 0 if task else position, "waiting": [], "again": []}
            self._tasks[task] = _TaskStream(len(rows), starts[task], seed, settings[task].data, own)
            self.waiting += [starts[task] + row for row in own["waiting"]]
            self._again += [starts[task] + row for row in own["again"]]
        sizes = {task: len(rows) for task, rows in parts.items()}
        self._shares = shares_at(config, episode, sizes) if config.tasks else {"": 1.0}

    def draw_the_waiting_again(self) -> None:
        """Take the prompts of the waiting groups first, since a fork has left their samples out."""
        self._again, self.waiting = self._again + self.waiting, []

    def take(self, count: int) -> np.ndarray:
        """Return the next rows, each of the task that is furthest behind its share."""
        rows, self._again = self._again[:count], self._again[count:]
        turns = [self._next_task() for _ in range(count - len(rows))]
        taken = {task: iter(self._tasks[task].take(turns.count(task))) for task in dict.fromkeys(turns)}
        return np.array([*rows, *(next(taken[task]) for task in turns)], np.int64)

    def batch(self, positions: range, samples_per_prompt: int) -> Batch:
        return self.prompts(self.take(len(positions)), samples_per_prompt)

    def prompts(self, rows: np.ndarray, samples_per_prompt: int) -> Batch:
        batch = self._data.batch(rows, samples_per_prompt)
        return batch.with_columns(**{DATA_ROW: rows[batch["group_id"]]})

    def observe(self, batch: Batch) -> None:
        """Tell each curriculum how its groups in `batch` have scored."""
        for task in self._tasks.values():
            if not (task.curriculum and len(batch)):
                continue
            rows, seed = batch[DATA_ROW] - task.start, derive_seed(task.seed, task.position)
            for members in batch.groups():
                if 0 <= (row := int(rows[members[0]])) < task.size:
                    task.curriculum.observe(row, batch["score"][members], self._config.algorithm.pass_score, seed)

    def metrics(self) -> dict[str, float]:
        resting = {name: (one.curriculum.resting, one.size) for name, one in self._tasks.items() if one.curriculum}
        if resting:
            resting[""] = sum(count for count, _ in resting.values()), sum(size for _, size in resting.values())
        return {f"{metric_prefix(name)}resting_fraction": count / size for name, (count, size) in resting.items()}

    def state(self) -> dict[str, Any]:
        tasks = {
            name: task.state() | {"waiting": task.among(self.waiting), "again": task.among(self._again)}
            for name, task in self._tasks.items()
        }
        return {"tasks": tasks}

    def _next_task(self) -> str:
        """Return the task that its share owes the most."""
        active = [task for task, share in self._shares.items() if share]
        for task in active:
            self._tasks[task].owed += self._shares[task]
        chosen = max(active, key=lambda task: self._tasks[task].owed)
        self._tasks[chosen].owed -= 1
        return chosen
