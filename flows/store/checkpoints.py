"""Workers write a checkpoint into a temporary folder. One manifest and one rename commit it for all models."""

import logging
import re
import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any

from flows.store import checksums, durable
from stages.worker.worker import FileEntry

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
FOLDER = re.compile(r"episode-[0-9]{6,}")
STORED_AS = {"best_metric": "merit"}  # the fields that have another key in the file
MODEL_FILES = ("*/rank-*", "*/bucket*")
log = logging.getLogger("rota")


@dataclass(frozen=True)
class Manifest:
    episode: int
    versions: dict[str, int]  # the models in it, and the episode that each one's weights are from
    states: dict[str, Any]  # of the stages that keep one, such as the KL controller
    best_metric: float | None  # its evaluation by `workflow.best`, signed so that higher is better
    files: dict[str, tuple[int, str]] = field(default_factory=dict)  # size and SHA-256
    format: int = FORMAT_VERSION
    best: tuple[float, int] | None = None  # the best kept checkpoint's metric and episode, to notice if it is lost
    position: int | None = None  # in the prompt stream. `position_of` reads it from any release
    sampled_through: int | None = None  # with rollouts in rounds: the last episode whose samples it holds


Confirm = Callable[[Path, Manifest], set[str]]  # returns the checkpoint's files that workers have found whole


class Checkpoints:
    """`Checkpoints` are rated against each other only between two of the episodes that `rescaled` returns."""

    def __init__(self, folder: Path, rescaled: Callable[[], list[int]] = list) -> None:
        self.folder, self._rescaled = folder, rescaled
        self._known_whole: set[int] = set()
        self._lock = Lock()  # trainers on other pools restore at the same time

    def path(self, episode: int) -> Path:
        return self.folder / f"episode-{episode:06d}"

    def manifests(self) -> list[Manifest]:
        """Return the manifests that can be read, oldest first."""
        return [manifest for folder in self.folders() if (manifest := _read_manifest(folder))]

    def newest_whole(self, confirm: Confirm | None = None) -> Manifest | None:
        """Return the newest checkpoint whose every byte is right. A damaged one is renamed, not removed."""
        with self._lock:
            for folder in reversed(self.folders()):
                manifest = _read_manifest(folder)
                damage = self.damage(manifest, confirm) if manifest else f"{MANIFEST} cannot be read"
                if manifest and not damage:
                    self._known_whole.add(manifest.episode)
                    return manifest
                durable.rename(folder, folder.with_name(f"damaged-{folder.name}-{time.time_ns()}"))
                fallback = next((earlier.name for earlier in reversed(self.folders())), "the initial weights")
                log.warning("Checkpoint %s is damaged (%s). Falling back to %s.", folder.name, damage, fallback)
        return None

    def best(self, through: int | None = None) -> Manifest | None:
        """Return the best checkpoint as of the episode `through`, or as of now."""
        comparable = [one for one in self.manifests() if self.is_comparable(one.episode, through)]
        rated = [one for one in comparable if one.best_metric is not None]
        return max(rated, key=lambda manifest: manifest.best_metric or 0.0, default=None)

    def is_comparable(self, episode: int, later: int | None = None) -> bool:
        """Return whether an episode's evaluation can be compared with that of `later`, or else with new ones."""
        rescaled = sorted(self._rescaled())
        if later is None:
            return episode >= max(rescaled, default=0)
        return episode <= later and bisect_right(rescaled, episode) == bisect_right(rescaled, later)

    def why_not_the_best(self) -> str:
        """Say why `best` cannot be used. The text is empty if it is whole, and no better one has been lost."""
        best, manifests = self.best(), self.manifests()
        if manifests and (noted := manifests[-1].best) and self.is_comparable(noted[1]):
            lost = [self.path(noted[1])] if best is None or noted[0] > (best.best_metric or 0.0) else []
        else:
            lost = [folder for folder in self.folders() if not _read_manifest(folder)]
        if lost:
            return f"{lost[0] / MANIFEST} is damaged or missing"
        if best is None:
            return "no checkpoint has an evaluation"
        damage = self.damage(best)
        return f"{self.path(best.episode)}/{damage}" if damage else ""

    def best_with(self, best_metric: float | None, episode: int) -> tuple[float, int] | None:
        """Return the best metric and its episode, for a new manifest. The earlier of two equals wins."""
        manifests = self.manifests()
        candidates = [(one.best_metric, one.episode) for one in manifests]
        candidates += [one.best for one in manifests[-1:] if one.best]
        candidates = [(value, number) for value, number in candidates if self.is_comparable(number, episode)]
        rated = [(value, number) for value, number in [*candidates, (best_metric, episode)] if value is not None]
        return max(rated, key=lambda candidate: candidate[0], default=None)

    def has(self, episode: int) -> bool:
        return _read_manifest(self.path(episode)) is not None

    def damage(self, manifest: Manifest, confirm: Confirm | None = None) -> str:
        """Say what is damaged, if anything. This process hashes the files that `confirm` has not found whole."""
        if manifest.episode in self._known_whole:
            return ""
        folder = self.path(manifest.episode)
        log.info("Checking %s (%.1f GB).", folder.name, sum(size for size, _ in manifest.files.values()) / 1e9)
        whole = confirm(folder, manifest) if confirm else set()
        for name, found in checksums.digests(folder, (name for name in manifest.files if name not in whole)).items():
            if found != manifest.files[name][1]:
                return f"{name} does not match its checksum" if found else f"{name} is missing"
        return ""

    def begin(self, episode: int) -> Path:
        # A name of its own: a worker of an abandoned save may still be writing to the last one.
        temporary = self.folder / f"{self.path(episode).name}.{time.time_ns()}{durable.TEMPORARY}"
        durable.make_folder(temporary)
        return temporary

    def commit(self, temporary: Path, manifest: Manifest, files: list[FileEntry]) -> None:
        entries = {str(Path(file).relative_to(temporary)): (size, digest) for file, size, digest in sorted(files)}
        for folder in {Path(file).parent for file, _, _ in files}:
            durable.sync(folder)
        content = {STORED_AS.get(name, name): value for name, value in asdict(manifest).items()}
        checksums.write_json(temporary / MANIFEST, content | {"files": entries})
        durable.move_into(temporary, self.path(manifest.episode), last=[MANIFEST])
        self._known_whole = {manifest.episode}

    def retain(self, newest: int, best: bool, sound: int = 0) -> None:
        """Keep the `newest` checkpoints, and that of the episode `sound`, to which a rollback may go back.

        With `best`, keep the best one too: of now, as of `sound`, and before each change of the evaluation.
        """
        ends = [None, sound, *(episode - 1 for episode in self._rescaled())] if best else []
        kept = [self.best(through=end) for end in ends]
        for manifest in self.manifests()[:-newest]:
            if manifest not in kept and manifest.episode != sound:
                self._remove(manifest)

    def remove_all(self) -> None:
        for manifest in self.manifests():
            self._remove(manifest)

    def folders(self) -> list[Path]:
        """Return the checkpoints' folders, oldest first, the damaged ones too."""
        folders = [folder for folder, _ in durable.named(self.folder, FOLDER) if folder.is_dir()]
        return [folder for folder in folders if any(next(folder.glob(ours), None) for ours in (MANIFEST, *MODEL_FILES))]

    def _remove(self, manifest: Manifest) -> None:
        """Remove what the manifest lists. It goes last, so that the next call finishes a removal that was cut off."""
        folder = self.path(manifest.episode)
        files = [folder / name for name in (*manifest.files, MANIFEST)]
        for file in files:
            file.unlink(missing_ok=True)
        for parent in sorted({file.parent for file in files}, reverse=True):
            durable.remove_if_empty(parent)


def _read_manifest(folder: Path) -> Manifest | None:
    names = {key: name for name, key in STORED_AS.items()}
    try:
        content = checksums.read_json(folder / MANIFEST)
        manifest = Manifest(**{names.get(key, key): value for key, value in content.items() if key != checksums.KEY})
        is_inside = all(not Path(name).is_absolute() and ".." not in Path(name).parts for name in manifest.files)
        return manifest if manifest.files and is_inside and folder.name == f"episode-{manifest.episode:06d}" else None
    except (ValueError, TypeError):
        return None
