"""The changes that resumes and forks have made to a run. The marker holds them, beside the newest settings."""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from conf.schema import Config
from conf.steering import assign
from flows.store.directory import RunDirectory


@dataclass(frozen=True)
class Change:
    episode: int  # the first under it
    settings: dict[str, Sequence[Any]] = field(default_factory=dict)  # each key's value before and after
    notes: list[str] = field(default_factory=list)  # what no setting shows, such as an edited file
    linked: list[str] = field(default_factory=list)  # those of `settings` that only followed another one

    def describe(self) -> str:
        settings = [
            f"{key}: {_shown(before)} -> {_shown(after)}"
            for key, (before, after) in self.settings.items()
            if key not in self.linked and before != after
        ]
        return "; ".join([*settings, *self.notes])


def read_changes(directory: RunDirectory) -> list[Change]:
    """In the order in which they were made."""
    return [Change(**stored) for stored in directory.metadata().get("changes", [])]


def config_at(newest: Config, changes: Sequence[Change], episode: int) -> Config:
    """The settings that were in force in `episode`."""
    later = [change for change in changes if change.episode > episode and change.settings]
    if not later:
        return newest
    config = copy.deepcopy(newest)
    for change in reversed(later):
        for key, (before, _) in change.settings.items():
            assign(config, key, copy.deepcopy(before))
    config.workflow.eval = {name: stage for name, stage in config.workflow.eval.items() if stage.op}  # added later
    return config


def _shown(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
