"""Checkpoints. The workers fill a folder set aside; one manifest and one rename commit it for all models at once."""

import hashlib
import json
import logging
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any

from flows.store import durable
from stages.worker import FileEntry

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
log = logging.getLogger("rota")


@dataclass(frozen=True)
class Manifest:
    episode: int  # also the data's cursor: the order of rows is a function of the episode
    versions: dict[str, int]  # the models in it, and the episode that each one's weights are from
    states: dict[str, Any]  # of the stages that keep one, such as the KL controller
    merit: float | None  # its evaluation by `workflow.best`, signed so that higher is better
    files: dict[str, tuple[int, str]] = field(default_factory=dict)  # size and SHA-256
    format: int = FORMAT_VERSION


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known_whole: set[int] = set()
        self._lock = Lock()  # trainers on other pools restore at the same time

    def path(self, episode: int) -> Path:
        return self.folder / f"episode-{episode:06d}"

    def manifests(self) -> list[Manifest]:
        """Oldest first. One that cannot be read is left out."""
        return [manifest for folder in self._committed() if (manifest := _read_manifest(folder))]

    def newest_whole(self) -> Manifest | None:
        """Checks every byte, once. A damaged checkpoint is set aside, not removed, and the one before is tried."""
        with self._lock:
            for folder in reversed(self._committed()):
                manifest = _read_manifest(folder)
                damage = self.damage(manifest) if manifest else f"{MANIFEST} cannot be read"
                if manifest and not damage:
                    self._known_whole.add(manifest.episode)
                    return manifest
                durable.rename(folder, folder.with_name(f"damaged-{folder.name}-{time.time_ns()}"))
                fallback = next((earlier.name for earlier in reversed(self._committed())), "the initial weights")
                log.warning("Checkpoint %s is damaged (%s). Falling back to %s.", folder.name, damage, fallback)
        return None

    def best(self) -> Manifest | None:
        rated = [manifest for manifest in self.manifests() if manifest.merit is not None]
        return max(rated, key=lambda manifest: manifest.merit or 0.0, default=None)

    def damage(self, manifest: Manifest) -> str:
        """Empty if there is none."""
        return "" if manifest.episode in self._known_whole else _find_damage(self.path(manifest.episode), manifest)

    def begin(self, episode: int) -> Path:
        # A name of its own: a worker of an abandoned save may still be writing to the last one.
        aside = self.folder / f"{self.path(episode).name}.{time.time_ns()}{durable.ASIDE}"
        durable.make_folder(aside)
        return aside

    def commit(self, aside: Path, manifest: Manifest, files: list[FileEntry]) -> None:
        entries = {str(Path(file).relative_to(aside)): (size, digest) for file, size, digest in sorted(files)}
        for folder in {Path(file).parent for file, _, _ in files}:
            durable.sync(folder)
        durable.write_file(aside / MANIFEST, json.dumps({**asdict(manifest), "files": entries}, indent=1))
        durable.rename(aside, self.path(manifest.episode))
        self._known_whole = {manifest.episode}

    def retain(self, newest: int, best: bool) -> None:
        champion = self.best() if best else None
        for manifest in self.manifests()[:-newest]:
            if manifest != champion:
                durable.remove_folder(self.path(manifest.episode))

    def abandon(self, aside: Path) -> None:
        shutil.rmtree(aside, ignore_errors=True)

    def _committed(self) -> list[Path]:
        return sorted(folder for folder in self.folder.glob("episode-*") if folder.name.split("-")[1].isdigit())


def _read_manifest(folder: Path) -> Manifest | None:
    try:
        return Manifest(**json.loads((folder / MANIFEST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _find_damage(folder: Path, manifest: Manifest) -> str:
    log.info("Checking %s (%.1f GB).", folder.name, sum(size for size, _ in manifest.files.values()) / 1e9)

    def check(name: str) -> str | None:
        size, digest = manifest.files[name]
        if not (folder / name).is_file():
            return f"{name} is missing"
        with open(folder / name, "rb") as stream:
            whole = (folder / name).stat().st_size == size and hashlib.file_digest(
                stream, "sha256"
            ).hexdigest() == digest
        return None if whole else f"{name} does not match its checksum"

    with ThreadPoolExecutor() as threads:
        return next(filter(None, threads.map(check, manifest.files)), "")
