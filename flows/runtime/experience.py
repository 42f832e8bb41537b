"""The columns of one round, as the stages finish them chunk by chunk."""

from collections.abc import Mapping
from threading import Lock
from typing import Any

import numpy as np

from flows.plan.types import Graph
from flows.store.journal import Journal, Record, Round
from stages.batch import Batch, Column


class Experience:
    def __init__(self, key: Round, graph: Graph, data: Batch) -> None:
        self.round, self.graph, self.data = key, graph, data
        self.all_rows = np.arange(len(data))
        self._records: dict[str, list[Record]] = {name: [] for name in graph}
        self._done = {name: np.zeros(len(data), bool) for name in graph}
        self._merged: dict[str, tuple[np.ndarray, Batch]] = {}
        self._lock = Lock()

    @classmethod
    def empty(cls) -> "Experience":
        """For a schedule that runs no stage."""
        return cls(Round("train", 0), {}, Batch({}))

    def recall(self, journal: Journal, given: Mapping[str, Record] | None = None) -> None:
        """Takes what the journal has. A record whose inputs are gone is dropped, since new inputs may differ.

        `given` has what the stages wrote in earlier rounds. It stands unless it, or an input, was computed again.
        """
        standing: set[str] = set()
        for name, node in self.graph.items():
            records = journal.read(self.round, name)
            if given and name in given and not records and standing.issuperset(node.producers):
                standing.add(name)
                self.add(name, given[name])
            for record in records:
                is_inside = record.rows.max() < len(self.data)
                if is_inside and self.ready(name, record.rows) and not self._done[name][record.rows].any():
                    self.add(name, record)
                else:
                    record.discard()

    def add(self, stage: str, record: Record) -> None:
        with self._lock:
            self._records[stage].append(record)
            self._merged.pop(stage, None)
            self._done[stage][record.rows] = True

    def records(self, stage: str) -> list[Record]:
        """In the order of their rows, not of their arrival, so that sums never depend on timing."""
        return sorted(self._records[stage], key=lambda record: record.rows[:1].tolist())

    def state_after(self, stage: str) -> dict[str, Any]:
        """Of a stage that ran once, on all rows."""
        return self.records(stage)[0].outcome.state

    def missing(self, stage: str) -> np.ndarray:
        return ~self._done[stage]

    def ready(self, stage: str, rows: np.ndarray) -> bool:
        return all(self._done[producer][rows].all() for producer in self.graph[stage].producers)

    def inputs(self, stage: str, rows: np.ndarray) -> Batch:
        node = self.graph[stage]
        return self._take(set(node.stage.reads.values()), node.producers, rows)

    def everything(self) -> Batch:
        return self._take(None, tuple(self.graph), self.all_rows)

    def _take(self, wanted: set[str] | None, producers: tuple[str, ...], rows: np.ndarray) -> Batch:
        columns: dict[str, Column] = {}
        for place, batch in [(self.all_rows, self.data), *map(self._merge, producers)]:
            chosen = Batch({name: column for name, column in batch.columns.items() if wanted is None or name in wanted})
            columns |= chosen.select(place[rows]).columns
        return Batch(columns)

    def _merge(self, stage: str) -> tuple[np.ndarray, Batch]:
        """A stage's chunks as one batch, and where each of the episode's rows is in it."""
        with self._lock:
            if stage not in self._merged:
                records = self.records(stage)
                rows = np.concatenate([record.rows for record in records])
                place = np.zeros(len(self.data), np.int64)
                place[rows] = np.arange(len(rows))
                self._merged[stage] = place, Batch.concat([record.outcome.batch for record in records])
            return self._merged[stage]
