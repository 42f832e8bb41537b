"""A stage is a plain function with a declaration, which is all that the planner and the runtime know about it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Generic, Literal, cast, get_args

import numpy as np
from typing_extensions import TypeVar

from conf.keys import as_of_the_run
from conf.schema import Config
from conf.tasks import metric_prefix
from stages.batch import Batch

Needs = Literal["sampling", "logprobs", "values", "scores"]
Compares = Literal["groups", "pairs"]
Role = Literal["reward", "sum", "teacher", "generation", "conversation"]
StageFunction = Callable[..., Mapping[str, Any] | None]
Columns = Sequence[str] | Callable[[Config], Iterable[str]]
Logs = Sequence[str] | Callable[[Config, "Binding"], Iterable[str]]
Capability = TypeVar("Capability", covariant=True, default=Any)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """`Traits` are the plain values of a declaration. A `Binding` carries them into the plan, and to the workers."""

    needs: Needs | None = None
    trains: bool = False
    settings: Sequence[str] | None = None
    compares: Compares | None = None
    needs_old_logprobs: bool = False
    continues: bool = False
    role: Role | None = None

    def may_read(self, keys: Iterable[str]) -> bool:
        """Return whether the op may read any of the settings `keys`."""
        return self.settings is None or not set(self.settings).isdisjoint(map(as_of_the_run, keys))


@dataclass(frozen=True)
class Stage(Traits):
    """A `Stage` is an op: a function and its declaration. docs/own-stage.md explains each field."""

    function: StageFunction
    reads: Columns = ()
    optional: Columns = ()
    writes: Columns = ()
    check: Callable[[Config], None] | None = None
    logs: Logs = ("*",)
    loss_inputs: Callable[[Binding], Iterable[str]] | None = None
    spares_old_logprobs: Callable[[Config], bool] | None = None
    like: Stage | None = None

    def __post_init__(self) -> None:
        for name, kind in (("needs", Needs), ("compares", Compares), ("role", Role)):
            if getattr(self, name) not in (None, *get_args(kind)):
                raise ValueError(f"A stage's `{name}` is one of {get_args(kind)}, not {getattr(self, name)!r}.")
        for name in ("reads", "optional", "writes", "logs", "settings"):
            names = getattr(self, name)
            if isinstance(names, str):
                raise ValueError(f"A stage's `{name}` is a list. Write [{names!r}].")
            if isinstance(names, Iterable):
                object.__setattr__(self, name, tuple(names))
        if self.needs_old_logprobs and not (self.trains and self.needs == "logprobs"):
            raise ValueError("`needs_old_logprobs` is for a stage with trains=True and needs='logprobs'.")
        if self.continues and self.needs != "sampling":
            raise ValueError("`continues` is for a stage with needs='sampling'.")

    def __call__(self, batch: Batch, context: Context, **args: Any) -> Mapping[str, Any] | None:
        return self.function(batch, context, **args)

    def adding(self, **more: Sequence[str]) -> Stage:
        """Return this op with `more` names in its `reads`, `optional`, `writes`, `logs` or `settings`."""
        longer: dict[str, Any] = {name: _extended(getattr(self, name), names) for name, names in more.items()}
        return replace(self, like=self, **longer)

    def traits(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(Traits)}

    @property
    def built_in(self) -> Stage | None:
        """Return the built-in op that this one is, or whose declaration it passes on."""
        if self.like:
            return self.like.built_in
        return self if getattr(self.function, "__module__", "").startswith("stages.") else None

    @property
    def own_settings(self) -> set[str]:
        """Return the `settings` that the user has declared, beyond those of the built-in op."""
        inherited = self.built_in.settings if self.built_in else None
        return set(self.settings or ()) - set(inherited or ())


def stage(*, like: Stage | None = None, **declared: Any) -> Callable[[StageFunction], Stage]:
    """Declare `function(batch, context, **args) -> {column: values}` as a stage, by the fields of `Stage`.

    A field that is not `declared` is taken from the op `like`, if one is given, except `spares_old_logprobs`.
    """
    if like is None:
        return lambda function: Stage(function, **declared)
    if not isinstance(like, Stage):
        raise TypeError(f"`like` takes a stage, such as stages.built_in('generate'), and not {like!r}.")
    # A wrapper may read the old log-probabilities, or take a step of its own first, so only it can say so.
    declared.setdefault("spares_old_logprobs", None)
    return lambda function: replace(like, function=function, like=like, **declared)


def column_names(columns: Columns, config: Config) -> tuple[str, ...]:
    """Return the names that a stage's `reads`, `optional` or `writes` has under these settings."""
    return tuple(columns(config) if callable(columns) else columns)


def algorithm_keys(*names: str) -> list[str]:
    return [f"algorithm.{name}" for name in names]


def _extended(names: Any, more: Sequence[str]) -> Any:
    if isinstance(more, str):
        raise ValueError(f"`adding` takes lists. Write [{more!r}].")
    if callable(names):
        return lambda *given: [*names(*given), *more]
    return None if names is None else [*names, *more]


@dataclass(frozen=True)
class Binding(Traits):
    """A `Binding` is a stage as one workflow uses it."""

    name: str
    op: str
    model: str | None
    reads: dict[str, str]  # from the op's column names to the workflow's
    writes: dict[str, str]
    args: dict[str, Any]
    optional: tuple[str, ...] = ()  # the keys of `reads` that are left out where no stage writes them
    is_own: bool = False  # True if the op neither is built in nor passes a built-in op's declaration on
    recomputes_logprobs: bool = False  # True if this update must find the `old_logprobs` that no stage writes
    tasks: tuple[str, ...] = ()  # if it names any, this reward passes over the rows of the other tasks

    def runs_on(self, task: str) -> bool:
        return not self.tasks or task in self.tasks


@dataclass
class Context(Generic[Capability]):
    """A `Context` holds what a stage knows beyond its batch, and collects what the stage reports.

    With `Context[Generator]`, a type checker holds the calls of `model` to that protocol of stages/engines/base.py.
    """

    config: Config
    episode: int = 1
    phase: str = "train"
    model: Capability = cast(Any, None)  # noqa: RUF009 (the engine of the stage's model, if it has one)
    # JSON values that a stage with no model keeps from episode to episode. Checkpoints hold them.
    state: dict[str, Any] = field(default_factory=dict)
    # From a metric's name to (sum, count); a count of None marks a total. Chunks and episodes add up.
    metrics: dict[str, tuple[float, float | None]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # In a stage with no model: the settings that a resume or a fork has changed from this episode on.
    changed: frozenset[str] = frozenset()
    recomputes_logprobs: bool = False  # as in the stage's `Binding`
    prefix: str = ""  # of the names that it logs under, in a context that `by_task` gave

    def by_task(self, batch: Batch) -> Iterator[tuple[np.ndarray, Context[Capability]]]:
        """Yield all rows with this context, and then each task's rows with a context that logs as `task_NAME_...`."""
        yield np.arange(len(batch)), self
        for task, rows in batch.task_rows().items():
            yield rows, self.of_task(task)

    def of_task(self, task: str) -> Context[Capability]:
        return replace(self, prefix=metric_prefix(task))

    def log_rows(self, name: str, batch: Batch, values: Any, where: np.ndarray | None = None) -> None:
        """Add a value for each row of `batch`, or for those `where` is true, to the mean `name` and to its task's."""
        for rows, context in self.by_task(batch):
            context.log(name, np.asarray(values)[rows if where is None else rows[where[rows]]])

    def log_tokens(self, name: str, batch: Batch, values: np.ndarray) -> None:
        """Add the `values` of the response tokens in `loss_mask` to the mean `name`, and to their task's."""
        mask = batch["loss_mask"]
        self.log(name, values[mask.values])
        for task, rows in batch.task_rows().items():
            self.of_task(task).log(name, mask.like(values).select(rows).values[mask.select(rows).values])

    def log(self, name: str, values: Any, count: float | None = None) -> None:
        """Add `values` to the mean `name`. With `count`, `values` is already a sum over that many."""
        array, name = np.asarray(values, dtype=np.float64), self.prefix + name
        total, seen = self.metrics.get(name, (0.0, 0.0))
        self.metrics[name] = (total + float(array.sum()), (seen or 0.0) + (array.size if count is None else count))

    def count(self, name: str, amount: float) -> None:
        """Add `amount` to the total `name`."""
        name = self.prefix + name
        self.metrics[name] = (self.metrics.get(name, (0.0, None))[0] + float(amount), None)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
