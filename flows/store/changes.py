"""The changes that resumes and forks have made to a run. The marker holds them, beside the newest settings."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from conf.redaction import REDACTED
from conf.schema import Config, with_settings
from conf.schema.setting import values_of

LONGEST_SHOWN = 200  # characters of a value, which may be a whole rubric


@dataclass(frozen=True)
class RunChange:
    episode: int  # the first episode that it holds for
    settings: dict[str, Sequence[Any]] = field(default_factory=dict)  # each key's value before and after
    notes: list[str] = field(default_factory=list)  # what no setting shows, such as an edited file
    linked: list[str] = field(default_factory=list)  # the keys of `settings` that only followed another setting
    # For each setting that names an update's code: the copy of that code as it was, relative to the run directory.
    earlier_code: dict[str, str] = field(default_factory=dict)

    def describe(self) -> str:
        settings = [
            f"{key}: {_shown(before)} -> {_shown(after)}"
            for key, (before, after) in self.settings.items()
            if key not in self.linked and before != after
        ]
        return "; ".join([*settings, *self.notes])


def config_at(newest: Config, changes: Sequence[RunChange], episode: int) -> Config:
    """Return the settings that were in force in `episode`."""
    later = [change for change in changes if change.episode > episode and change.settings]
    if not later:
        return newest
    earlier = {key: before for change in reversed(later) for key, (before, _) in change.settings.items()}
    values = values_of(newest)
    config = with_settings(newest, {key: _with_secrets(value, values.get(key)) for key, value in earlier.items()})
    evaluation = {name: stage for name, stage in config.workflow.eval.items() if stage.op}  # the others came later
    return replace(config, workflow=replace(config.workflow, eval=evaluation))


def _with_secrets(earlier: Any, newest: Any) -> Any:
    """Return a setting's earlier value, with the secrets that its newest value still has in the same places."""
    if isinstance(earlier, dict) and isinstance(newest, dict):
        return {name: _with_secrets(item, newest.get(name)) for name, item in earlier.items()}
    if isinstance(earlier, list) and isinstance(newest, list):
        return [*map(_with_secrets, earlier, newest), *earlier[len(newest) :]]
    if isinstance(earlier, str) and isinstance(newest, str) and REDACTED in earlier:
        pattern = ".+".join(map(re.escape, earlier.split(REDACTED)))
        if re.fullmatch(pattern, newest, re.DOTALL):
            return newest
    return earlier


def _shown(value: Any) -> str:
    is_plain = isinstance(value, str) and value and value.isprintable()
    text: str = value if is_plain else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= LONGEST_SHOWN else f"{text[: LONGEST_SHOWN // 2]}...{text[-LONGEST_SHOWN // 2 :]}"
