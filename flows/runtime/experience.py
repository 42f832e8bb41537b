"""An `Experience` holds the columns of one round, as the stages finish them chunk by chunk."""

from collections.abc import Mapping
from dataclasses import replace
from threading import Lock
from typing import Any

import numpy as np

from flows.plan.types import Graph
from flows.store.journal import Journal, Record, Round
from flows.store.upgrade import with_later_columns
from stages.batch import Batch, Column
from stages.ops.reward import Extras


class Experience:
    def __init__(self, key: Round, graph: Graph, data: Batch) -> None:
        self.round, self.graph, self.data = key, graph, data
        self.all_rows = np.arange(len(data))
        self._records: dict[str, list[Record]] = {name: [] for name in graph}
        self._done = {name: np.zeros(len(data), bool) for name in graph}
        # For each stage and row: which of the stage's records has it, and where.
        self._places = {name: np.zeros((2, len(data)), np.int64) for name in graph}
        self._lock = Lock()

    def recall(self, journal: Journal, given: Mapping[str, Record] | None = None) -> None:
        """Take what the journal has. A record whose inputs are gone is dropped, since new inputs may differ.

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
                    batch = with_later_columns(record.outcome.batch, node.stage)
                    self.add(name, replace(record, outcome=replace(record.outcome, batch=batch)))
                else:
                    record.discard()

    def add(self, stage: str, record: Record) -> None:
        with self._lock:
            numbers, places = self._places[stage]
            numbers[record.rows], places[record.rows] = len(self._records[stage]), np.arange(len(record.rows))
            self._records[stage].append(record)
            self._done[stage][record.rows] = True

    def records(self, stage: str) -> list[Record]:
        """Return the records in the order of their rows, not of their arrival, so that sums never depend on timing."""
        return sorted(self._records[stage], key=lambda record: record.rows[:1].tolist())

    def state_after(self, stage: str) -> dict[str, Any]:
        """Return the state of a stage that ran once, on all rows."""
        return self.records(stage)[0].outcome.state

    def missing(self, stage: str) -> np.ndarray:
        return ~self._done[stage]

    def ready(self, stage: str, rows: np.ndarray) -> bool:
        return all(self._done[producer][rows].all() for producer in self.graph[stage].producers)

    def inputs(self, stage: str, rows: np.ndarray) -> Batch:
        node = self.graph[stage]
        return self._take(set(node.stage.reads.values()), node.producers, rows)

    def columns(self, *names: str) -> Batch:
        """Return the data's columns, and those of `names` that a stage has written."""
        writers = tuple(name for name, node in self.graph.items() if set(names) & set(node.stage.writes.values()))
        return self._take({*self.data.columns, *names}, writers, self.all_rows)

    def everything(self) -> Batch:
        return self._take(None, tuple(self.graph), self.all_rows)

    def _take(self, wanted: set[str] | None, producers: tuple[str, ...], rows: np.ndarray) -> Batch:
        columns: dict[str, Column] = _only(wanted, self.data).select(rows).columns
        for stage in producers:
            columns |= self._written(stage, wanted, rows).columns
        return Batch(columns)

    def _written(self, stage: str, wanted: set[str] | None, rows: np.ndarray) -> Batch:
        with self._lock:
            records, (numbers, places) = list(self._records[stage]), self._places[stage][:, rows]
        members = {number: np.flatnonzero(numbers == number) for number in dict.fromkeys(numbers.tolist() or [0])}
        parts = [_only(wanted, records[number].outcome.batch).select(places[own]) for number, own in members.items()]
        return Batch.concat(parts).select(np.argsort(np.concatenate(list(members.values()))))


def _only(wanted: set[str] | None, batch: Batch) -> Batch:
    return Batch({name: column for name, column in batch.columns.items() if wanted is None or name in wanted})


def with_extras(experience: Experience) -> Batch:
    """Return every column of the round, and as `extras` what each reward said of a sample beside its score."""
    extras: list[dict[str, Extras]] = [{} for _ in experience.all_rows]
    for name, of_stage in _by_stage(experience).items():
        for row, given in enumerate(of_stage):
            if given:
                extras[row][str(experience.graph[name].stage.model)] = given
    batch = experience.everything()
    return batch.with_columns(extras=tuple(extras)) if any(extras) else batch


def extras_column(stage: str) -> str:
    return f"extras of {stage}"


def extras_as_columns(experience: Experience) -> dict[str, tuple[Extras, ...]]:
    """Return the extras as columns, so that they stay with their samples from a round to its episode."""
    return {extras_column(name): tuple(extras) for name, extras in _by_stage(experience).items()}


def extras_state(batch: Batch, stage: str) -> dict[str, Any]:
    """Undo `extras_as_columns` for one stage's record."""
    return {"extras": list(batch[extras_column(stage)])} if extras_column(stage) in batch else {}


def _by_stage(experience: Experience) -> dict[str, list[Extras]]:
    extras: dict[str, list[Extras]] = {}
    for name in (name for name, node in experience.graph.items() if node.stage.role == "reward"):
        extras[name] = [{} for _ in experience.all_rows]
        for record in experience.records(name):
            for row, given in zip(record.rows, record.outcome.state.get("extras", ()), strict=False):
                extras[name][row] = given
    return extras
