"""A `Batch` holds immutable named columns, with a value for each sample or for each token.

The columns that the shipped stages share:

    sample_id, group_id   per row. The responses to one prompt share a group; a pair's two rows share both ids
    prompt_ids            per token, after the chat template
    prompt                the text or the list of messages, as it was read
    open_reasoning        the tag, such as <think>, with which the prompt has begun the reasoning; else empty
    row                   the data row's other columns, as a dict
    task                  with `tasks`: the name of the sample's task
    response_ids          per token, with the EOS token if one was sampled
    loss_mask             per response token: whether it counts
    response              the response as text
    chosen                per row of a pair: whether it is the preferred one
    sampler_logprobs, finish_reason, weight_version    written by generation
    token_versions        per response token, with `sampling.tokens_per_round`: the weights that sampled it
    rollout_messages      after several turns: the messages from the assistant's first on. `response` is the last turn
    transcript            the same as text, in pieces: {"row", "trained", "text"}
    prompt_mask           per response token, with `rollout.agent`: whether it is of a later row's prompt
    routed_experts        with `algorithm.replay_routing`, per token of a sample but its last: [layers, top k]
    allowed               with top-p, top-k or an agent: the set that each token was drawn from (engines/allowed.py)
    temperatures          per response token, with `rollout.agent` or `tasks`: the temperature of its request
    score                 per row; NaN where the reward is missing
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Protocol

import numpy as np

TASK = "task"


@dataclass(frozen=True, eq=False)
class Ragged:
    """A `Ragged` holds rows of different lengths, stored end to end."""

    values: np.ndarray
    lengths: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", _frozen(self.values))
        object.__setattr__(self, "lengths", _frozen(np.asarray(self.lengths, dtype=np.int64)))
        if len(self.values) != self.lengths.sum():
            raise ValueError(f"{len(self.values)} values cannot fill rows of {self.lengths.sum()} in all")

    @classmethod
    def from_rows(cls, rows: Iterable[Any], dtype: Any) -> Ragged:
        arrays = [np.asarray(row, dtype=dtype) for row in rows]
        return cls(_end_to_end(arrays) if arrays else np.zeros(0, dtype), np.array([len(row) for row in arrays]))

    @classmethod
    def blank(cls, rows: int, dtype: Any) -> Ragged:
        """Return `rows` empty rows."""
        return cls(np.zeros(0, dtype), np.zeros(rows))

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.read_rows(np.arange(len(self)))

    def __getitem__(self, row: int) -> np.ndarray:
        end = self.ends[row]
        return self.values[end - self.lengths[row] : end]

    def read_rows(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        ends, lengths = self.ends[rows].tolist(), self.lengths[rows].tolist()
        return (self.values[end - length : end] for end, length in zip(ends, lengths, strict=True))

    @cached_property
    def ends(self) -> np.ndarray:
        return _frozen(np.cumsum(self.lengths))

    @property
    def empty(self) -> np.ndarray:
        """Return an array of length 0 with this column's dtype and value shape."""
        return self.values[:0]

    @property
    def row_index(self) -> np.ndarray:
        """Return, for each value, the number of its row."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def like(self, values: np.ndarray) -> Ragged:
        """Return a `Ragged` of other `values`, in rows of the same lengths."""
        return Ragged(values, self.lengths)

    def select(self, rows: np.ndarray) -> Ragged:
        return Ragged(np.concatenate([self.empty, *self.read_rows(rows)]), self.lengths[rows])

    def extended(self, more: Ragged) -> Ragged:
        """Return each row followed by the same row of `more`."""
        if isinstance(self, LazyRagged) or isinstance(more, LazyRagged):
            return LazyRagged.end_to_end(self, more)
        order = np.argsort(np.concatenate([self.row_index, more.row_index]), kind="stable")
        return Ragged(_end_to_end([self.values, more.values])[order], self.lengths + more.lengths)

    def tolist(self) -> list[list[Any]]:
        return [row.tolist() for row in self]


class RowSource(Protocol):
    def read_rows(self, rows: np.ndarray) -> Iterator[np.ndarray]: ...


@dataclass(frozen=True, eq=False)
class _Pieces:
    """`_Pieces` is the source of one row that is made of other sources' rows, as a partial rollout is of its rounds."""

    pieces: tuple[tuple[RowSource, int], ...]

    def read_rows(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        read = [values for source, place in self.pieces for values in source.read_rows(np.array([place]))]
        whole = np.concatenate(read) if read else np.zeros(0)
        return (whole for _ in rows)


@dataclass(frozen=True, eq=False)
class _Filled:
    """`_Filled` is the source whose row `n` is `n` times its `value`."""

    value: np.generic

    def read_rows(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return (np.full(length, self.value) for length in rows.tolist())


class LazyRagged(Ragged):
    """A `LazyRagged` only knows where its rows are. Iterating reads one at a time, and `values` reads them all.

    `select`, `Batch.concat` and pickling read nothing, so a rank that is given a whole batch reads only its share.
    """

    def __init__(
        self, sources: Sequence[RowSource], places: np.ndarray, lengths: np.ndarray, empty: np.ndarray
    ) -> None:
        """Row `i` is row `places[i]` of `sources[i]`."""
        self._sources, self._places, self._empty = sources, places, empty
        object.__setattr__(self, "lengths", _frozen(lengths))

    @classmethod
    def of(cls, source: RowSource, lengths: np.ndarray, empty: np.ndarray) -> LazyRagged:
        return cls([source] * len(lengths), np.arange(len(lengths)), lengths, empty)

    @classmethod
    def joined(cls, parts: Sequence[Ragged]) -> LazyRagged:
        lazy = [part if isinstance(part, LazyRagged) else cls.of(part, part.lengths, part.empty) for part in parts]
        shape = next((part.empty.shape for part in parts if part.lengths.any()), (0,))
        return cls(
            [source for part in lazy for source in part._sources],
            np.concatenate([part._places for part in lazy]),
            np.concatenate([part.lengths for part in lazy]),
            np.zeros(shape, np.result_type(*{part.empty.dtype for part in parts})),
        )

    @classmethod
    def end_to_end(cls, first: Ragged, second: Ragged) -> LazyRagged:
        """Return each row of `first` followed by the same row of `second`."""
        both, rows = cls.joined([first, second]), len(first)
        sources = [_Pieces((*both._pieces(row), *both._pieces(rows + row))) for row in range(rows)]
        return cls(sources, np.zeros(rows, np.int64), first.lengths + second.lengths, both.empty)

    @classmethod
    def repeated(cls, values: np.ndarray, lengths: np.ndarray) -> LazyRagged:
        """Return rows of these `lengths`, each filled with its own one of `values`."""
        sources = [_Filled(value) for value in values]
        return cls(sources, lengths, lengths, values[:0])

    def _pieces(self, row: int) -> tuple[tuple[RowSource, int], ...]:
        source = self._sources[row]
        if not self.lengths[row]:
            return ()
        if isinstance(source, _Pieces):
            return source.pieces
        if type(source) is Ragged:  # a copy, so that the row is sent without the rest of its column
            return ((source.select(self._places[row : row + 1]), 0),)
        return ((source, int(self._places[row])),)

    def __reduce__(self) -> tuple[Any, ...]:
        """Send along the rows that are in memory, but not the other rows of their columns."""
        held = np.flatnonzero([type(source) is Ragged for source in self._sources])
        own = Ragged(np.concatenate([self._empty, *self.read_rows(held)]), self.lengths[held])
        places = self._places.copy()
        places[held] = np.arange(len(held))
        sources = [own if type(source) is Ragged else source for source in self._sources]
        return LazyRagged, (sources, places, self.lengths, self._empty)

    def __repr__(self) -> str:
        return f"LazyRagged({len(self)} rows of {self.lengths.sum()} {self._empty.dtype} values)"

    def __getitem__(self, row: int) -> np.ndarray:
        (values,) = self.read_rows(np.array([row]))
        return values

    @cached_property
    def values(self) -> np.ndarray:
        values = np.empty((self.lengths.sum(), *self._empty.shape[1:]), self._empty.dtype)
        for end, row in zip(self.ends.tolist(), self, strict=True):
            values[end - len(row) : end] = row
        return _frozen(values)

    @property
    def empty(self) -> np.ndarray:
        return self._empty

    def read_rows(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for source, run in groupby(rows.tolist(), self._sources.__getitem__):
            for values in source.read_rows(self._places[list(run)]):
                yield values.astype(self._empty.dtype, copy=False) if len(values) else self._empty

    def select(self, rows: np.ndarray) -> Ragged:
        rows = np.arange(len(self))[rows]
        sources = [self._sources[row] for row in rows.tolist()]
        return LazyRagged(sources, self._places[rows], self.lengths[rows], self._empty)


# Numbers are arrays, tokens are Ragged, and anything else (text, messages, rows) is a tuple of JSON values.
Column = np.ndarray | Ragged | tuple[Any, ...]


class Batch:
    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = {name: _as_column(values) for name, values in columns.items()}
        sizes = {name: len(column) for name, column in self._columns.items()}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"the columns of a batch must have one length, not {sizes}")

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> Any:
        if name not in self._columns:
            raise KeyError(f"no column '{name}' among {sorted(self._columns)}; a stage sees only what it `reads`")
        return self._columns[name]

    def __repr__(self) -> str:
        return f"Batch({len(self)} rows: {', '.join(self._columns)})"

    @property
    def columns(self) -> dict[str, Column]:
        return dict(self._columns)

    def with_columns(self, **columns: Any) -> Batch:
        return Batch({**self._columns, **columns})

    def without(self, *names: str) -> Batch:
        return Batch({name: column for name, column in self._columns.items() if name not in names})

    def select(self, rows: Sequence[int] | np.ndarray) -> Batch:
        index = np.asarray(rows, dtype=np.int64)
        return Batch({name: _select(column, index) for name, column in self._columns.items()})

    def loaded(self) -> Batch:
        """Return the batch with every column in memory, so that it outlives the journal's files."""
        lazy = {name: column for name, column in self._columns.items() if isinstance(column, LazyRagged)}
        return self.with_columns(**{name: column.like(column.values) for name, column in lazy.items()})

    def groups(self, by: str = "group_id") -> list[np.ndarray]:
        """Return the row numbers of each distinct value of the column `by`, in order of first appearance."""
        return [np.array(rows) for rows in indices_by_key(self[by].tolist())]

    def task_rows(self) -> dict[str, np.ndarray]:
        """Return the row numbers of each task, by its name. A run without tasks gives none."""
        tasks = self._columns.get(TASK)
        if not isinstance(tasks, tuple):
            return {}
        return {tasks[rows[0]]: np.array(rows) for rows in indices_by_key(tasks)}

    @staticmethod
    def concat(batches: Sequence[Batch]) -> Batch:
        return Batch({name: _concat([batch[name] for batch in batches]) for name in batches[0].columns})


def indices_by_key(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the indices of each distinct key, in order of first appearance."""
    members: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        members.setdefault(key, []).append(index)
    return list(members.values())


def _end_to_end(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate `arrays`. A token's value may be an array itself, whose shape the empty ones do not have."""
    shape = next((array.shape[1:] for array in arrays if len(array)), ())
    return np.concatenate([array if len(array) else array.reshape(0, *shape) for array in arrays])


def _frozen(array: np.ndarray) -> np.ndarray:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def _as_column(values: Any) -> Column:
    if isinstance(values, Ragged | tuple):
        return values
    if isinstance(values, np.ndarray):
        return _frozen(values) if values.dtype.kind in "biuf" else tuple(values.tolist())
    items = list(values)
    if items and all(isinstance(item, int | float | np.number | np.bool_) for item in items):
        return _frozen(np.array(items))
    return tuple(items)


def _select(column: Column, rows: np.ndarray) -> Column:
    if isinstance(column, tuple):
        return tuple(column[row] for row in rows)
    return column.select(rows) if isinstance(column, Ragged) else column[rows]


def _concat(parts: list[Any]) -> Column:
    if all(isinstance(part, Ragged) for part in parts):
        if any(isinstance(part, LazyRagged) for part in parts):
            return LazyRagged.joined(parts)
        return Ragged(_end_to_end([part.values for part in parts]), np.concatenate([part.lengths for part in parts]))
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    return tuple(item for part in parts for item in (part if isinstance(part, tuple) else part.tolist()))
