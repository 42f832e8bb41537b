"""What a launch continues from, and what the models and the export of that work are known by."""

import copy
import hashlib
import json
import os
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from conf.load import reload_config
from conf.schema import Config
from conf.secrets import public_settings, redactor_for, without_variables
from flows.plan.steps import ModelStep
from flows.plan.types import Plan
from flows.store.changes import config_at
from flows.store.directory import RunDirectory
from flows.store.forks import ForkPoint
from flows.store.metadata import Metadata

NO_WEIGHTS = "a function or service"


@dataclass(frozen=True)
class StoredRun:
    """A `StoredRun` is the work that a launch continues: the run's own, or a new fork's parent up to its checkpoint."""

    directory: RunDirectory = field(compare=False)
    config: Config  # with no secrets
    metadata: Metadata
    finished: int  # episodes
    unfinished: dict[int, dict[Path, tuple[str, str]]]  # `Journal.files` of each episode that has only begun
    fork: ForkPoint | None = None

    @classmethod
    def find(cls, config: Config) -> "StoredRun | None":
        """Return what a launch of `config` continues, or None for a run that starts from nothing."""
        directory = directory_of(config)
        directory.require_free()
        if directory.has_work:
            journal, finished = directory.journal, directory.finished_episodes()
            unfinished = {one: journal.files(one) for one in journal.episodes() if one > finished or not finished}
            return cls(directory, *_history(directory, config), finished, unfinished)
        if not config.runtime.fork_from:
            return None
        fork = ForkPoint.find(config.runtime.fork_from, config.runtime.fork_episode)
        stored, metadata = _history(fork.parent, config)
        first = fork.checkpoint.episode + 1
        return cls(
            fork.parent, config_at(stored, metadata.changes, first), _as_of(first, metadata), first - 1, {}, fork
        )


def directory_of(config: Config) -> RunDirectory:
    assert config.runtime.output_dir, "`with_directory` comes first"
    return RunDirectory(config.runtime.output_dir)


def stored_config(directory: RunDirectory) -> Config:
    """With no secrets."""
    return _read_back(directory.settings())


def _history(directory: RunDirectory, now: Config) -> tuple[Config, Metadata]:
    """Return a run's settings and metadata, without what has become a secret since they were stored."""
    stored, metadata = stored_config(directory), directory.metadata()
    if not now.from_environment:
        return stored, metadata
    scrub = redactor_for(now).scrub
    changes = [
        replace(one, settings={key: scrub(one.settings[key]) for key in one.settings}) for one in metadata.changes
    ]
    return comparable_config(replace(stored, from_environment=now.from_environment)), replace(metadata, changes=changes)


def _as_of(first: int, parent: Metadata) -> Metadata:
    """Return a parent's metadata for a fork that goes on with the episode `first`."""
    later = [change for change in parent.changes if change.episode > first]
    # A fork undoes its parent's later settings, but reads the files and held-out rows as they are now.
    has_newer_files = any(change.notes for change in later)
    return replace(
        parent.without_models(key for change in later for key in change.settings),
        changes=[change for change in parent.changes if change.episode <= first],
        rescaled=[min(episode, first) for episode in parent.rescaled if has_newer_files or episode <= first],
        rescored=[min(episode, first) for episode in parent.rescored if has_newer_files or episode <= first],
    )


def comparable_config(config: Config) -> Config:
    """As it would be read back from a run directory."""
    return _read_back(public_settings(config))


def model_identities(plan: Plan) -> dict[str, str]:
    paths = {
        name: str(placed.spec.settings.path) if placed.slots else NO_WEIGHTS for name, placed in plan.models.items()
    }
    identities = {path: identity_of(path) for path in set(paths.values())}  # most models share the policy's folder
    return {name: identities[path] for name, path in paths.items()}


def identity_of(path: str) -> str:
    """A folder is known by samples of its weights, since hashing them all would take minutes. Others, by their name."""
    files = sorted(Path(path).glob("*.safetensors")) + sorted(Path(path).glob("pytorch_model*.bin"))
    return hashlib.sha256(b"".join(map(_sampled, files))).hexdigest() if files else path


def export_settings(plan: Plan) -> list[str]:
    """What `export/` holds. A finished run is exported again if this changes."""
    return [
        f"{step.id} {plan.models[step.model].spec.settings.lora.export}"
        for step in plan.phases["export"]
        if isinstance(step, ModelStep) and step.kind in ("rewind", "export")
    ]


def _sampled(file: Path) -> bytes:
    size = file.stat().st_size
    with open(file, "rb") as stream:
        return b"".join(os.pread(stream.fileno(), 4096, size * index // 64) for index in range(64))


def _read_back(settings: dict[str, Any]) -> Config:
    """A secret may be rotated, or its variable unset by now."""
    text = json.dumps(without_variables(settings))
    return copy.deepcopy(_reloaded(text, Path.cwd()))


@lru_cache(maxsize=4)
def _reloaded(text: str, cwd: Path) -> Config:
    """A launch asks several times, and OmegaConf is slow. Relative paths are taken from `cwd`."""
    return reload_config(json.loads(text))
