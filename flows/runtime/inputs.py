"""What a launch hands to the loop."""

from dataclasses import dataclass, field
from typing import Any

from conf.schema import Config
from flows.plan.types import Plan
from flows.store.changes import Change
from flows.store.directory import RunDirectory
from stages.data.dataset import Dataset
from stages.data.tokenizer import Tokenizer
from stages.rollout.processes import UserCode


@dataclass(frozen=True)
class MultiTurn:
    """What rollouts of several turns need in the driver."""

    code: UserCode
    tokenizer: Tokenizer
    paused: list[Any] = field(default_factory=list)  # the `RolloutPool` of the partial rollouts, once there is one


@dataclass(frozen=True)
class Prepared:
    """A run that has passed every check, and holds the lock of its directory."""

    config: Config
    plan: Plan
    directory: RunDirectory
    data: Dataset | None
    held_out: dict[str, Dataset]  # by phase: `eval`, or `eval_NAME` for a named set
    code: dict[str, str] = field(default_factory=dict)  # from each `file.py:name` to its copy in the run directory
    changes: list[Change] = field(default_factory=list)
    turns: MultiTurn | None = None
    seed_names: dict[str, str] = field(default_factory=dict)  # each model's `ModelSpec.seed_name`

    @property
    def last_episode(self) -> int:
        return last_episode(self.config, self.plan)


def last_episode(config: Config, plan: Plan) -> int:
    return config.runtime.num_episode if plan.trains else 1
