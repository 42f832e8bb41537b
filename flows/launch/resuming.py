"""This module makes the settings with which a stored run goes on, in its own directory or as a fork."""

import logging
from collections.abc import Sequence

from conf.errors import Refusal
from conf.load import reload_config
from conf.loading.completion import HELD_OUT, is_the_users
from conf.loading.overrides import parse_override
from conf.redaction import REDACTED
from conf.schema import Config
from conf.schema.setting import values_of
from conf.secrets import public_settings
from flows.store.code import with_stored_objects
from flows.store.continuity import ForkPoint, stored_config
from flows.store.directory import RunDirectory
from flows.store.metadata import config_at

log = logging.getLogger("rota")


def resumed_config(run_dir: str, overrides: Sequence[str] = ()) -> Config:
    directory = RunDirectory(run_dir)
    directory.require_marker()
    config = reload_config(directory.settings(), ["runtime.allow_changes=true", *overrides])
    config.runtime.output_dir = str(directory.path)  # it may have moved
    check_no_secret_is_missing(config)
    return with_stored_objects(config, directory)


def forked_config(
    run_dir: str, new_dir: str, episode: int | str | None = None, overrides: Sequence[str] = ()
) -> Config:
    """Return the settings that the parent had in the episode after the checkpoint, with `overrides` on top."""
    directory, parent = RunDirectory(new_dir), RunDirectory(run_dir)
    for override in map(parse_override, overrides):
        if override.key in ("runtime.output_dir", "runtime.fork_from", "runtime.fork_episode"):
            raise Refusal(f"{override.key} is set by the fork's own arguments. Leave it out.")
    if directory.has_work:  # the same command again goes on with the fork, as when a job is put back in its queue
        stored = stored_config(directory).runtime
        is_same_episode = not isinstance(episode, int) or episode == stored.fork_episode
        if stored.fork_from != str(parent.path) or not is_same_episode:
            raise Refusal(f"'{directory.path}' holds another run already. Give the fork a new folder.")
        return resumed_config(new_dir, ["runtime.allow_changes=false", *overrides])
    first = ForkPoint.find(run_dir, episode).checkpoint.episode + 1
    changes, settings = parent.metadata().changes, parent.settings()
    if later := [change for change in changes if change.episode > first and change.settings]:
        settings = public_settings(config_at(reload_config(settings), changes, first))
    for change in later:
        log.warning("The fork leaves out what its parent changed at episode %d: %s", change.episode, change.describe())
    for change in (change for change in changes if change.episode > first and change.notes):
        log.warning("The fork reads your files as they are now. Its parent noted later: %s", "; ".join(change.notes))
    config = reload_config(settings, overrides)
    leaves_built_in_data = is_the_users(config.runtime.data_path) and not is_the_users(settings["runtime"]["data_path"])
    if leaves_built_in_data and not (is_the_users(config.runtime.eval_data_path) or HELD_OUT in config.typed):
        config.runtime.eval_data_path = None  # an experiment's, which says nothing of the new data
    config.runtime.output_dir, config.runtime.allow_changes = str(directory.path), False
    config.runtime.fork_from = str(parent.path)
    config.runtime.fork_episode = None if episode is None else first - 1  # a live parent's newest is taken at launch
    check_no_secret_is_missing(config)
    return with_stored_objects(config, parent)


def check_no_secret_is_missing(config: Config) -> None:
    for key, value in values_of(config).items():
        if REDACTED in str(value):
            raise Refusal(f"{key} held a secret, which was not stored. Give it again: {key}=...")
