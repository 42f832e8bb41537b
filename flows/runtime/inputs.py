"""A launch hands these values to the loop."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conf.schema import Config
from flows.plan.types import Plan
from flows.store.code import Shipment
from flows.store.continuity import ForkPoint
from flows.store.directory import RunDirectory
from flows.store.metadata import Metadata, RunChange
from stages.data.benchmarks.benchmark import Benchmark
from stages.data.dataset import Dataset
from stages.data.mixture import Mixture
from stages.data.tokenizer import Tokenizer
from stages.rollout.processes import UserCode


@dataclass(frozen=True)
class MultiTurn:
    """`MultiTurn` is what rollouts of several turns need, by task. A run without tasks is the one task ""."""

    codes: dict[str, UserCode]  # of the tasks that have tools, an environment or an agent
    tokenizers: dict[str, Tokenizer]
    paused: list[Any] = field(default_factory=list)  # the `TaskPools` of the partial rollouts, once there are any


@dataclass(frozen=True)
class ResolvedRun:
    """A `ResolvedRun` has passed every check. Assigning to any of its settings raises."""

    settings: Config  # as the run stores them
    config: Config  # as the workers get them: with the pins, and with what was measured in the data
    plan: Plan
    directory: RunDirectory
    metadata: Metadata
    data: Dataset | Mixture | None
    held_out: dict[str, Dataset | Mixture]  # by phase: `eval`, or `eval_NAME` for a named set
    code: Shipment
    turns: MultiTurn | None
    resources: ExitStack = field(default_factory=ExitStack)  # closing it ends the processes of `turns`
    benchmarks: dict[str, Benchmark] = field(default_factory=dict)  # the held-out sets of lm-eval's, by phase

    # `prepare` does these to the stored work before the run goes on.
    new_changes: tuple[RunChange, ...] = ()
    outdated_records: tuple[Path, ...] = ()
    fork: ForkPoint | None = None

    @property
    def evaluated(self) -> list[str]:
        """Return the phase of each held-out set."""
        return [*self.held_out, *self.benchmarks]

    @property
    def last_episode(self) -> int:
        return last_episode(self.config, self.plan)


def last_episode(config: Config, plan: Plan) -> int:
    return config.runtime.num_episode if plan.trains else 1
