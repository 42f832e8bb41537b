"""What a launch continues from, and what the models and the export of that work are known by."""

import copy
import hashlib
import json
import os
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.load import reload_config
from conf.redaction import REDACTED
from conf.schema import Config
from conf.schema.setting import walk
from conf.secrets import public_settings, redactor_for, without_variables
from flows.plan.steps import ModelStep
from flows.plan.types import Plan
from flows.store.changes import Change, config_at, read_changes
from flows.store.directory import RunDirectory
from flows.store.forks import ForkPoint

NO_WEIGHTS = "a function or service"


@dataclass(frozen=True)
class Past:
    """The run's own stored work, or for a fork that has not begun, its parent's up to the checkpoint."""

    directory: RunDirectory
    config: Config  # with no secrets
    metadata: dict[str, Any]
    changes: list[Change]
    finished: int  # episodes
    fork: ForkPoint | None = None

    @classmethod
    def find(cls, config: Config, directory: RunDirectory) -> "Past | None":
        if directory.has_work:
            stored, changes = _history(directory, config)
            return cls(directory, stored, directory.metadata(), changes, directory.finished_episodes())
        if not config.runtime.fork_from:
            return None
        fork = ForkPoint.find(config.runtime.fork_from, config.runtime.fork_episode)
        stored, changes = _history(fork.parent, config)
        episode = fork.checkpoint.episode
        in_force = config_at(stored, changes, episode + 1)
        metadata = fork.parent.metadata()
        for change in reversed(changes):
            if change.episode > episode + 1:  # what the parent noted since is of models that the fork does not have
                metadata = _without_models_of(change, metadata)
        # A fork undoes its parent's later settings, but reads the files and held-out rows as they are now.
        has_newer_files = any(change.notes for change in changes if change.episode > episode + 1)
        for key in ("rescaled", "rescored"):
            firsts = metadata.get(key, [])
            metadata[key] = [min(first, episode + 1) for first in firsts if has_newer_files or first <= episode + 1]
        earlier = [change for change in changes if change.episode <= episode + 1]
        return cls(fork.parent, in_force, metadata, earlier, episode, fork)


def stored_config(directory: RunDirectory) -> Config:
    """With no secrets."""
    return _read_back(directory.settings())


def _history(directory: RunDirectory, now: Config) -> tuple[Config, list[Change]]:
    """Return a run's settings and changes, without what has become a secret since they were stored."""
    stored, changes = stored_config(directory), read_changes(directory)
    if not now.from_environment:
        return stored, changes
    stored = comparable_config(replace(stored, from_environment=now.from_environment))
    return stored, [_scrubbed(change, now) for change in changes]


def _scrubbed(change: Change, now: Config) -> Change:
    redactor = redactor_for(now)
    return replace(change, settings={key: redactor.scrub(values) for key, values in change.settings.items()})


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


def check_no_secret_is_missing(config: Config) -> None:
    for key, value, _ in walk(config):
        if REDACTED in str(value):
            raise Refusal(f"{key} held a secret, which was not stored. Give it again: {key}=...")


def _sampled(file: Path) -> bytes:
    size = file.stat().st_size
    with open(file, "rb") as stream:
        return b"".join(os.pread(stream.fileno(), 4096, size * index // 64) for index in range(64))


def _without_models_of(change: Change, metadata: dict[str, Any]) -> dict[str, Any]:
    names = {key.split(".")[1] for key in change.settings if re.fullmatch(r"models\.\w+\.path", key)}
    return forget_models(names, metadata)


def forget_models(names: set[str], metadata: dict[str, Any]) -> dict[str, Any]:
    """The marker's content without the identities and the hub's commits of these models."""
    pinned = metadata.get("pinned", {})
    revisions = {name: pin for name, pin in pinned.get("revisions", {}).items() if name not in names}
    models = {name: identity for name, identity in metadata.get("models", {}).items() if name not in names}
    return metadata | {"models": models, "pinned": pinned | {"revisions": revisions}}


def _read_back(settings: dict[str, Any]) -> Config:
    """A secret may be rotated, or its variable unset by now."""
    text = json.dumps(without_variables(settings))
    return copy.deepcopy(_reloaded(text, Path.cwd()))


@lru_cache(maxsize=4)
def _reloaded(text: str, cwd: Path) -> Config:
    """A launch asks several times, and OmegaConf is slow. Relative paths are taken from `cwd`."""
    return reload_config(json.loads(text))
