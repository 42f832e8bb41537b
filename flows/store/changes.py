"""The changes that resumes and forks have made to a run. The marker holds them, beside the newest settings."""

import copy
import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conf.redaction import REDACTED
from conf.schema import Config
from conf.schema.setting import walk
from conf.steering import assign
from flows.store import durable
from flows.store.directory import RunDirectory

LONGEST_SHOWN = 200  # characters of a value, which may be a whole rubric


@dataclass(frozen=True)
class Change:
    episode: int  # the first under it
    settings: dict[str, Sequence[Any]] = field(default_factory=dict)  # each key's value before and after
    notes: list[str] = field(default_factory=list)  # what no setting shows, such as an edited file
    linked: list[str] = field(default_factory=list)  # those of `settings` that only followed another one
    # For a setting that named an update's code: the copy of that code as it was, from the run directory.
    earlier_code: dict[str, str] = field(default_factory=dict)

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
    values = {key: value for key, value, _ in walk(newest)}
    for change in reversed(later):
        for key, (before, _) in change.settings.items():
            assign(config, key, _with_secrets(copy.deepcopy(before), values.get(key)))
    config.workflow.eval = {name: stage for name, stage in config.workflow.eval.items() if stage.op}  # added later
    return config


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


def keep_earlier_code(directory: RunDirectory, reference: str, episode: int) -> str | None:
    """Copies the run's present copy of `file.py:name`, with the files beside it. None if it has no one such copy."""
    place, _, name = reference.rpartition(":")
    homes = [home for home in directory.path.glob("code/files-*") if (home / Path(place).name).is_file()]
    if not place.endswith(".py") or len(homes) != 1:
        return None
    kept = directory.path / "code" / f"before-{episode:06d}-{homes[0].name}"
    if not kept.exists():  # an earlier change at this episode has the older code
        temporary = kept.with_suffix(durable.TEMPORARY)
        shutil.rmtree(temporary, ignore_errors=True)
        shutil.copytree(homes[0], temporary, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        durable.rename(temporary, kept)
    return f"{kept.relative_to(directory.path) / Path(place).name}:{name}"


def _shown(value: Any) -> str:
    is_plain = isinstance(value, str) and value and value.isprintable()
    text: str = value if is_plain else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= LONGEST_SHOWN else f"{text[: LONGEST_SHOWN // 2]}...{text[-LONGEST_SHOWN // 2 :]}"
