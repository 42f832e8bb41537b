"""Stage: a plain function that declares the columns it reads and writes, and what it needs of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, cast

import numpy as np
from typing_extensions import TypeVar

from conf.schema import Config
from stages.batch import Batch

Needs = Literal["sampling", "logprobs", "values", "scores"]
StageFunction = Callable[..., Mapping[str, Any] | None]
# The names of a stage's metrics, in which `*` stands for any text, or a function that gives them.
Logs = Sequence[str] | Callable[[Config, "Binding"], Iterable[str]]
Capability = TypeVar("Capability", covariant=True, default=Any)


@dataclass(frozen=True)
class Stage:
    function: StageFunction
    reads: tuple[str, ...]
    optional: tuple[str, ...]
    writes: tuple[str, ...]
    needs: Needs | None
    trains: bool
    check: Callable[[Config], None] | None
    logs: Logs = ("*",)

    def __call__(self, batch: Batch, context: Context, **args: Any) -> Mapping[str, Any] | None:
        return self.function(batch, context, **args)


def stage(
    *,
    reads: Sequence[str] = (),
    optional: Sequence[str] = (),
    writes: Sequence[str] = (),
    needs: Needs | None = None,
    trains: bool = False,
    check: Callable[[Config], None] | None = None,
    logs: Logs = ("*",),
) -> Callable[[StageFunction], Stage]:
    """Declares `function(batch, context, **args) -> {column: values}` as a stage.

    Every stage gets `sample_id` and `group_id`, its `reads`, and those of `optional` that the workflow has.
    A stage that `needs` a model is called with chunks of whole groups, on any replica; a chunk may be empty.
    One that `trains` is called with the whole batch on every rank. One with no model is called once with
    the whole batch. `check` may raise `Refusal` for settings that the stage cannot work with, before launch.
    `logs` names its metrics, so that a `workflow.best` that names none is refused before launch too.
    """
    return lambda function: Stage(function, tuple(reads), tuple(optional), tuple(writes), needs, trains, check, logs)


@dataclass(frozen=True)
class Binding:
    """A stage as a workflow uses it."""

    name: str
    op: str
    model: str | None
    reads: dict[str, str]  # from the op's column names to the workflow's
    writes: dict[str, str]
    args: dict[str, Any]
    needs: Needs | None
    trains: bool


@dataclass
class Context(Generic[Capability]):
    """What a stage knows beyond its batch, and where it reports.

    `Context[Generator]` has a type checker hold the calls of `model` to that protocol of stages/engines/base.py.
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

    def log(self, name: str, values: Any, count: float | None = None) -> None:
        """Adds to a mean: all of `values`, or a sum with its `count`."""
        array = np.asarray(values, dtype=np.float64)
        total, seen = self.metrics.get(name, (0.0, 0.0))
        self.metrics[name] = (total + float(array.sum()), (seen or 0.0) + (array.size if count is None else count))

    def count(self, name: str, amount: float) -> None:
        """Adds to a total."""
        self.metrics[name] = (self.metrics.get(name, (0.0, None))[0] + float(amount), None)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
