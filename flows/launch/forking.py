"""A new fork first takes a snapshot of its parent, and replays there to an episode that has no checkpoint."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from glob import glob

from conf.errors import Refusal
from conf.keys import with_settings
from conf.load import reload_config
from conf.redaction import REDACTED
from conf.schema import Config
from conf.schema.health import SIGNS
from conf.schema.setting import values_of, walk
from flows.launch.prepare import prepare
from flows.process.errors import RunFailed
from flows.runtime.inputs import ResolvedRun
from flows.store import durable
from flows.store.code import with_stored_objects
from flows.store.continuity import ForkPoint, directory_of
from flows.store.directory import MARKER, OUR_NAMES, SHARED_FOLDERS, RunDirectory
from flows.store.snapshot import PARENT, despite_pruning, take_snapshot

# A fork may change these for its own episodes. The replay takes its other changeable settings, such as the placement.
NOT_FOR_THE_REPLAY = (
    *("data.", "health.", "plan.", "runtime.data_path", "runtime.eval", "tasks."),
    *("runtime.export_best", "runtime.keep_best", "runtime.save"),
)
log = logging.getLogger("rota")
Train = Callable[[ResolvedRun], None]
Prepare = Callable[[Config], AbstractContextManager[ResolvedRun]]


@contextmanager
def with_its_parent_held(config: Config, train: Train, prepare: Prepare = prepare) -> Iterator[Config]:
    """Yield the settings to launch. If a new fork fails before it has its checkpoint, nothing of it is left."""
    directory = directory_of(config)
    directory.require_free()
    if not config.runtime.fork_from or directory.has_work:
        yield config
        return
    was_there = set(os.listdir(directory.path)) if directory.path.is_dir() else None
    is_ours, snapshot = False, RunDirectory(directory.path / PARENT)
    try:
        with directory.locked():
            is_ours = True
            with directory.writing():
                episode = despite_pruning(lambda: _hold_the_parent(config, snapshot))
            config = with_settings(config, {"runtime.fork_episode": episode})
            if not snapshot.checkpoints.has(episode):
                _replay(config, snapshot, train, prepare)
        yield config
    finally:
        if is_ours:
            shutil.rmtree(snapshot.path, ignore_errors=True)
            _remove_unless_it_has_work(directory, was_there)


def _hold_the_parent(config: Config, snapshot: RunDirectory) -> int:
    point = ForkPoint.find(str(config.runtime.fork_from), config.runtime.fork_episode)
    take_snapshot(point.parent, point.checkpoint.episode, snapshot)
    return point.checkpoint.episode


def _replay(fork: Config, snapshot: RunDirectory, train: Train, prepare: Prepare) -> None:
    """Resume the snapshot, which repeats the parent's updates with the settings that they had, and saves at the end."""
    episode = fork.runtime.fork_episode
    log.info("The parent has no checkpoint of episode %d, so its journal is replayed to there first.", episode)
    try:
        with prepare(_replay_settings(fork, snapshot)) as run:
            train(replace(run, plan=replace(run.plan, phases=run.plan.phases | {"export": ()})))
    except (Refusal, RunFailed) as error:
        cause = str(error).replace(str(snapshot.path), str(fork.runtime.fork_from))
        raise type(error)(f"The parent's journal could not be replayed to episode {episode}.\n{cause}") from None


def _replay_settings(fork: Config, snapshot: RunDirectory) -> Config:
    config = with_stored_objects(reload_config(snapshot.settings()), snapshot)
    given, values = values_of(fork), {}
    for key, value, rules in walk(config):
        has_moved = key.endswith("path") and isinstance(value, str) and os.path.isabs(value) and _is_gone(value)
        is_free = rules.changeable and not key.startswith(NOT_FOR_THE_REPLAY)
        if key in given and (is_free or has_moved or REDACTED in str(value)):
            values[key] = given[key]
    values |= {"runtime.output_dir": str(snapshot.path), "runtime.allow_changes": True}
    values |= {"runtime.num_episode": fork.runtime.fork_episode, "runtime.num_data_epochs": None}
    values |= {"health.ignore": list(SIGNS), "report.tensorboard": False, "report.wandb_project": None}
    return with_settings(config, values)


def _is_gone(path: str) -> bool:
    return not glob(path) and not os.path.exists(path)


def _remove_unless_it_has_work(directory: RunDirectory, was_there: set[str] | None) -> None:
    """Remove what the launch has written, and the folder too if the launch has made it."""
    if directory.has_work:
        return
    for name in {*OUR_NAMES, *SHARED_FOLDERS, MARKER, ".lock", ".owner"} - (was_there or set()):
        if (directory.path / name).is_dir():
            shutil.rmtree(directory.path / name, ignore_errors=True)
        else:
            (directory.path / name).unlink(missing_ok=True)
    if was_there is None:
        durable.remove_if_empty(directory.path)
