"""This module says which episodes of a run can be had again, and takes a run directory back to one of them."""

import re
from itertools import groupby
from pathlib import Path

from conf.errors import Refusal
from flows.store import durable
from flows.store.copies import as_lines
from flows.store.directory import RunDirectory

EPISODE_FILE = re.compile(r"(train|eval\w*)-(?P<episode>[0-9]{6,9})\.[\w.]+")


def reachable_episodes(directory: RunDirectory) -> dict[int, int]:
    """Return each episode whose weights can be had, with the checkpoint that its replay starts from.

    Episode 0 is the weights that the run began with, which a fork does not have.
    """
    began = directory.settings()["runtime"]["fork_episode"] or 0
    saved = {manifest.episode for manifest in directory.checkpoints.manifests() if manifest.episode >= began}
    journalled, reachable = set(directory.journal.episodes()), {} if began else {0: 0}
    for episode in range(1, max([directory.finished_episodes(), *saved]) + 1):
        if episode in saved:
            reachable[episode] = episode
        elif episode in journalled and episode - 1 in reachable:
            reachable[episode] = reachable[episode - 1]
    return reachable


def find_episode(directory: RunDirectory, wanted: int | str | None) -> int:
    """Return the episode that a user asks for: by number, as `best`, or with None that of the newest checkpoint."""
    saved = [manifest.episode for manifest in directory.checkpoints.manifests()]
    if wanted == "best":
        if best := directory.checkpoints.best():
            return best.episode
        raise Refusal(f"'{directory.path}' has no checkpoint with an evaluation. {_what_it_has(directory, saved)}")
    if wanted is None and saved:
        return saved[-1]
    if isinstance(wanted, int) and wanted in saved:  # `reachable_episodes` would read every kept sample
        return wanted
    reachable = [episode for episode in reachable_episodes(directory) if episode]
    if wanted is None and reachable:
        return reachable[-1]
    if isinstance(wanted, int) and wanted in reachable:
        return wanted
    if not saved and not reachable:
        raise Refusal(f"'{directory.path}' has no checkpoint, and has finished no episode that its journal holds.")
    raise Refusal(
        f"'{directory.path}' has no checkpoint of episode {wanted}, and its journal does not lead there. "
        f"{_what_it_has(directory, saved)}"
    )


def _what_it_has(directory: RunDirectory, saved: list[int]) -> str:
    replayable = [episode for episode in reachable_episodes(directory) if episode and episode not in saved]
    kept = f"The episodes that it keeps: {', '.join(map(str, saved)) or 'none'} (see runtime.keep_checkpoints)."
    return f"{kept} A fork can also replay to {_in_ranges(replayable)}." if replayable else kept


def _in_ranges(episodes: list[int]) -> str:
    """Return sorted `episodes` as text, such as `1 to 4, 10`."""
    runs = [[episode for _, episode in run] for _, run in groupby(enumerate(episodes), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def episode_files(run_path: Path) -> dict[Path, int]:
    """Return the files of samples, of scores and of tokens, each with its episode."""
    folders = (run_path / "samples", run_path / "scores", run_path / "tokens")
    return {file: int(name["episode"]) for folder in folders for file, name in durable.named(folder, EPISODE_FILE)}


def supersede_after(directory: RunDirectory, last: int) -> None:
    """Move the episodes after `last` to `superseded-...`. After each move, what is left is a run that can resume."""
    rows = directory.metrics.read()
    for manifest in reversed(directory.checkpoints.manifests()):
        if manifest.episode > last:
            directory.supersede(directory.checkpoints.path(manifest.episode))
    for episode in reversed(directory.journal.episodes()):
        if episode > last:
            directory.supersede(directory.journal.path(episode))
    directory.copies.drop_after(last)
    if len(rows) > last:
        directory.keep_superseded_copy(directory.metrics.path)
        durable.write_file(directory.metrics.path, as_lines(rows[:last]))
    for file, episode in episode_files(directory.path).items():
        if episode > last:
            directory.supersede(file)
