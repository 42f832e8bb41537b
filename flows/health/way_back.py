"""This module words what a user can do about a collapse, and how a run has ended."""

import shlex

from conf.schema import Config
from flows.health.findings import Finding, standing_collapse
from flows.health.history import History
from flows.store.continuity import stored_config
from flows.store.directory import RunDirectory
from flows.store.rewinding import reachable_episodes


def way_back(directory: RunDirectory, config: Config, collapse: Finding) -> str:
    """Return the commands that lead back to before `collapse`, and past it."""
    path, metadata = shlex.quote(str(directory.path)), directory.metadata()
    before = max((episode for episode in reachable_episodes(directory) if episode < collapse.onset), default=0)
    lines = []
    if len(metadata.rollbacks) < config.health.max_rollbacks and config.health.on_collapse != "rollback":
        lines.append(f"To roll back: python -m flows.resume {path} health.on_collapse=rollback")
    if before:
        lower = History([], config, metadata).lower_rate()
        lines.append(f"To try other settings: python -m flows.fork {path} NEW_DIR --episode {before} {lower}")
    if metadata.finished is None and collapse.sign != "not_finite":
        lines.append(f"To go on as it is: python -m flows.resume {path} health.on_collapse=notify")
    return "\n".join(lines)


def verdict(directory: RunDirectory) -> list[str]:
    """Return the lines with which a finished run ends if it has collapsed."""
    collapse = standing_collapse(directory)
    if not collapse:
        return []
    commands = way_back(directory, stored_config(directory), collapse).splitlines()
    return [*commands, f"The run ended collapsed ({collapse.sign}, since episode {collapse.onset}). {collapse.message}"]
