"""The columns of one round, as the stages finish them chunk by chunk."""

from collections.abc import Mapping
from dataclasses import replace
from threading import Lock
from typing import Any

import numpy as np

from flows.plan.types import Graph
from flows.store.journal import Journal, Record, Round
from flows.store.upgrade import with_later_columns
from stages.batch import Batch, Column
from stages.stage import Binding


class Experience:
    def __init__(self, key: Round, graph: Graph, data: Batch) -> None:
        self.round, self.graph, self.data = key, graph, data
        self.all_rows = np.arange(len(data))
        self._records: dict[str, list[Record]] = {name: [] for name in graph}
        self._done = {name: np.zeros(len(data), bool) for name in graph}
        # For each stage and row: which of the stage's records has it, and where.
        self._places = {name: np.zeros((2, len(data)), np.int64) for name in graph}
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
            records = [_upgraded(record, node.stage) for record in journal.read(self.round, name)]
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
            numbers, places = self._places[stage]
            numbers[record.rows], places[record.rows] = len(self._records[stage]), np.arange(len(record.rows))
            self._records[stage].append(record)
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
        columns: dict[str, Column] = _only(wanted, self.data).select(rows).columns
        for stage in producers:
            columns |= self._written(stage, wanted, rows).columns
        return Batch(columns)

    def _written(self, stage: str, wanted: set[str] | None, rows: np.ndarray) -> Batch:
        """It touches only the records that have these rows."""
        with self._lock:
            records, (numbers, places) = list(self._records[stage]), self._places[stage][:, rows]
        members = {number: np.flatnonzero(numbers == number) for number in dict.fromkeys(numbers.tolist() or [0])}
        parts = [_only(wanted, records[number].outcome.batch).select(places[own]) for number, own in members.items()]
        return Batch.concat(parts).select(np.argsort(np.concatenate(list(members.values()))))


def _upgraded(record: Record, stage: Binding) -> Record:
    return replace(record, outcome=replace(record.outcome, batch=with_later_columns(record.outcome.batch, stage)))


def _only(wanted: set[str] | None, batch: Batch) -> Batch:
    return Batch({name: column for name, column in batch.columns.items() if wanted is None or name in wanted})
