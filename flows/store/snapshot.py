"""A snapshot holds what a fork or an export needs of another run, which may go on and prune its own files."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from conf.errors import Refusal
from flows.store import durable
from flows.store.checkpoints import MANIFEST, Manifest
from flows.store.copies import as_lines
from flows.store.directory import MARKER, SETTINGS, RunDirectory
from flows.store.rewinding import reachable_episodes
from flows.store.rollouts import PHASE
from stages.images.store import IMAGES

PARENT = ".parent"  # the snapshot in a new fork's folder, until the fork has its own checkpoint
ATTEMPTS = 20
Result = TypeVar("Result")


def despite_pruning(take: Callable[[], Result]) -> Result:
    """Call `take` again if a file that it had chosen is gone."""
    gone = retry_if_exception_type(FileNotFoundError)
    try:
        return Retrying(retry=gone, stop=stop_after_attempt(ATTEMPTS), reraise=True)(take)
    except FileNotFoundError as error:
        raise Refusal(f"'{error.filename}' is missing. Choose another episode.") from None


def hold(source: Path, names: Iterable[str], target: Path) -> None:
    """Give `target` the files `names` of `source`, as hard links where the file system allows that."""
    with ExitStack() as stack:
        to_copy = {}
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(source / name, target / name)
            except OSError:  # all are opened before the first is copied, since an open file outlasts its removal
                to_copy[name] = stack.enter_context(open(source / name, "rb"))
        for name, stream in to_copy.items():
            with open(target / name, "wb") as copy:
                shutil.copyfileobj(stream, copy)


def take_snapshot(parent: RunDirectory, episode: int, snapshot: RunDirectory) -> None:
    """Make `snapshot` a run that was stopped after `episode`, with the parent's best checkpoint up to there."""
    shutil.rmtree(snapshot.path, ignore_errors=True)
    manifests = {manifest.episode: manifest for manifest in parent.checkpoints.manifests()}
    base = episode if episode in manifests else reachable_episodes(parent).get(episode)
    if base is None or (base and base not in manifests):
        raise FileNotFoundError(2, "it has just been pruned", str(parent.checkpoints.path(episode)))
    best = parent.checkpoints.best(through=episode)
    chosen = {one.episode: one for one in (manifests.get(base), best) if one}
    names = [name for manifest in chosen.values() for name in _checkpoint_files(parent, manifest)]
    if base < episode:
        names += _journal_files(parent, base, episode)
        names += [str(file.relative_to(parent.path)) for file in (parent.path / "code").rglob("*") if file.is_file()]
        names += [f"{IMAGES}/{digest}" for digest in parent.image_digests()]
    hold(parent.path, names, snapshot.path)
    if base < episode and reachable_episodes(parent).get(episode) is None:  # the listing may have met the pruning
        raise FileNotFoundError(2, "it has just been pruned", str(parent.journal.path(base + 1)))
    durable.write_file(snapshot.metrics.path, as_lines(parent.finished_rows()[:episode]))
    for name in (SETTINGS, "plan.json", MARKER):
        if (parent.path / name).is_file():
            shutil.copyfile(parent.path / name, snapshot.path / name)


def _checkpoint_files(parent: RunDirectory, manifest: Manifest) -> list[str]:
    folder = parent.checkpoints.path(manifest.episode).relative_to(parent.path)
    return [str(folder / name) for name in (*manifest.files, MANIFEST)]


def _journal_files(parent: RunDirectory, base: int, episode: int) -> list[str]:
    """Return the records of the episodes to replay, and the rollouts that ran ahead of them."""
    ahead = episode + (parent.settings()["runtime"].get("max_staleness") or 0)
    return [
        str(file.relative_to(parent.path))
        for number in range(base + 1, ahead + 1)
        for file, (phase, _) in parent.journal.files(number).items()
        if number <= episode or phase == PHASE
    ]
