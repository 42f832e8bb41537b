"""This module finds the stored work that a launch continues, and what its models and its export are known by."""

import hashlib
import json
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.load import reload_config
from conf.schema import Config
from conf.schema.setting import frozen
from conf.secrets import public_settings, redactor_for, without_variables
from flows.plan.steps import ModelStep
from flows.plan.types import Plan
from flows.store import checksums, durable
from flows.store.best import no_checkpoint_beats_the_start
from flows.store.checkpoints import Manifest
from flows.store.copies import as_lines
from flows.store.directory import RunDirectory
from flows.store.metadata import Metadata, config_at
from flows.store.rewinding import episode_files, find_episode
from flows.store.rollouts import rollout_files, waiting_positions
from flows.store.samples import evaluated_phases
from flows.store.snapshot import PARENT

NO_WEIGHTS = "a function or service"
COPYING_THREADS = 8  # each image waits for the disk
log = logging.getLogger("rota")


@dataclass(frozen=True)
class ForkPoint:
    """A `ForkPoint` is where a fork begins. It copies the parent's checkpoint and history into the fork."""

    parent: RunDirectory
    source: RunDirectory  # of the checkpoints: the parent, or its snapshot once the fork has taken one
    checkpoint: Manifest  # with no files, until an episode that has no checkpoint is replayed to
    with_best: bool = True  # whether the parent's best checkpoint is copied too
    with_pending: bool = True  # whether the samples that wait in the checkpoint are copied

    @classmethod
    def find(cls, run_dir: str, wanted: int | str | None, snapshot: RunDirectory | None = None) -> "ForkPoint":
        parent = RunDirectory(run_dir)
        parent.require_marker()
        source, settings = snapshot if snapshot and snapshot.exists else parent, parent.settings()
        episode = find_episode(source, wanted)
        if wanted == "best" and (unbeaten := no_checkpoint_beats_the_start(parent, settings["workflow"]["best"])):
            raise Refusal(f"{unbeaten}\nStart a new run, or give --episode {episode} to fork that checkpoint.")
        saved = {manifest.episode: manifest for manifest in source.checkpoints.manifests()}
        checkpoint = saved.get(episode, Manifest(episode, {}, {}, None))
        began = settings["runtime"]["fork_episode"] or 0
        if episode < began:
            raise Refusal(
                f"'{parent.path}' is a fork from episode {began}, and holds the checkpoint of episode "
                f"{episode} only as its best. Fork the run that it came from."
            )
        return cls(parent, source, checkpoint)

    def substitutes(self) -> list[list[int]]:
        """Return the `PromptStream.substitutes` by which a fork samples the prompts of the waiting groups anew."""
        folder, files = self.source.checkpoints.path(self.checkpoint.episode), self.checkpoint.files
        for name, found in checksums.digests(folder, rollout_files(self.checkpoint)).items():
            if found != files[name][1]:
                raise Refusal(
                    f"'{self._original(self.checkpoint) / name}' is missing or damaged. Fork from another checkpoint."
                )
        earlier = dict(self.parent.metadata().substitutes)
        waiting = [earlier.get(position, position) for position in waiting_positions(folder, self.checkpoint)]
        return [list(item) for item in (earlier | dict(enumerate(waiting, self.checkpoint.position or 0))).items()]

    def copy_to(self, fork: RunDirectory) -> None:
        """Copy the files, and link none, so that no damage reaches both runs. This may be repeated after a crash."""
        episode = self.checkpoint.episode
        rows = self.source.finished_rows()[:episode]
        fork.checkpoints.remove_all()
        fork.copies.drop_after(-1)
        durable.write_file(fork.metrics.path, as_lines(rows))
        steps = [step for step in self.parent.steps.salvage()[0] if step.get("episode", 0) <= episode]
        durable.write_file(fork.steps.path, as_lines([step for step in steps if step.get("schedule") != "export"]))
        for file, number in episode_files(self.parent.path).items():
            if number <= episode and file.is_file():
                durable.write_file(fork.path / file.relative_to(self.parent.path), file.read_bytes())
        self._copy_images(fork)
        phases = ["train", *evaluated_phases(self.parent.path)]
        for number, row in enumerate([None, *rows]):
            fork.copies.keep(number, row, sorted(phases))
        best = self.source.checkpoints.best(through=episode) if self.with_best else None
        if best and best.episode < episode:
            self._copy_checkpoint(best, fork)
        checkpoint = replace(self.checkpoint, position=fork.metadata().first_position)
        self._copy_checkpoint(checkpoint if self.with_pending else _without_pending(checkpoint), fork)
        durable.write_file(fork.health.path, as_lines(self._findings()))
        if self.parent.finished_rows()[:episode] != rows:
            raise Refusal(f"'{self.parent.path}' has meanwhile rolled back to before episode {episode}. Fork it again.")
        fork.record_metadata(baseline=self.parent.metadata().baseline, forking=False)
        shutil.rmtree(fork.path / PARENT, ignore_errors=True)

    def _copy_images(self, fork: RunDirectory) -> None:
        """Copy all of them, since the samples and the waiting groups may name images that only a tool has made."""

        def copy(digest: str) -> None:
            try:
                fork.images.copy_from(self.parent.images, digest)
            except OSError as error:
                if error.errno:  # the disk's own, such as that it is full
                    raise
                log.warning("'%s' is damaged, and is not copied.", self.parent.images.folder / digest)

        with ThreadPoolExecutor(COPYING_THREADS) as threads:
            list(threads.map(copy, self.parent.image_digests()))

    def _findings(self) -> list[dict[str, Any]]:
        """Return the parent's lines of health.jsonl up to the fork, less those that its rollbacks have undone."""
        metadata, rows = self.parent.metadata(), []
        for row in self.parent.health.salvage()[0]:
            episode = row.get("episode", 0)
            if episode <= self.checkpoint.episode and not metadata.rollback_that_undid(
                episode, row.get("rollbacks", 0)
            ):
                rows.append(row | {"rollbacks": 0})
        return rows

    def _original(self, manifest: Manifest) -> Path:
        return self.parent.checkpoints.path(manifest.episode)

    def _copy_checkpoint(self, manifest: Manifest, fork: RunDirectory) -> None:
        source, temporary = self.source.checkpoints.path(manifest.episode), fork.checkpoints.begin(manifest.episode)
        size = sum(size for size, _ in manifest.files.values())
        log.info("Copying the checkpoint of episode %d (%.1f GB).", manifest.episode, size / 1e9)
        try:
            for name in manifest.files:
                durable.make_folder((temporary / name).parent)
                shutil.copyfile(source / name, temporary / name)
                durable.sync(temporary / name)
            found = checksums.digests(temporary, manifest.files)
            if damaged := [name for name, (_, digest) in manifest.files.items() if found[name] != digest]:
                file = self._original(manifest) / damaged[0]
                raise Refusal(f"'{file}' does not match its checksum. Fork from another checkpoint.")
            files = [(str(temporary / name), size, digest) for name, (size, digest) in manifest.files.items()]
            fork.checkpoints.commit(temporary, replace(manifest, best=None), files)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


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
        fork = ForkPoint.find(
            config.runtime.fork_from, config.runtime.fork_episode, RunDirectory(directory.path / PARENT)
        )
        stored, metadata = _history(fork.parent, config)
        first = fork.checkpoint.episode + 1
        in_force = config_at(stored, metadata.changes, first)
        return cls(fork.parent, in_force, _as_of(first, metadata), fork.checkpoint.episode, {}, fork)


def directory_of(config: Config) -> RunDirectory:
    assert config.runtime.output_dir, "`with_directory` comes first"
    return RunDirectory(config.runtime.output_dir)


def stored_config(directory: RunDirectory) -> Config:
    return _read_back(directory.settings())


def _history(directory: RunDirectory, now: Config) -> tuple[Config, Metadata]:
    """Return a run's settings and metadata, without what has become a secret since they were stored."""
    stored, metadata = stored_config(directory), directory.metadata()
    if not now.from_environment:
        return stored, metadata
    scrub, changes = redactor_for(now).scrub, metadata.changes
    changes = [replace(one, settings={key: scrub(one.settings[key]) for key in one.settings}) for one in changes]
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
    """Return `config` as it would be read back from a run directory."""
    return _read_back(public_settings(config))


def model_identities(plan: Plan) -> dict[str, str]:
    paths = {
        name: str(placed.spec.settings.path) if placed.slots else NO_WEIGHTS for name, placed in plan.models.items()
    }
    identities = {path: identity_of(path) for path in set(paths.values())}  # most models share the policy's folder
    return {name: identities[path] for name, path in paths.items()}


def identity_of(path: str) -> str:
    """Return a digest of samples of a folder's weights, since all of them would take minutes, or else `path`."""
    files = sorted(Path(path).glob("*.safetensors")) + sorted(Path(path).glob("pytorch_model*.bin"))
    return hashlib.sha256(b"".join(map(_sampled, files))).hexdigest() if files else path


def export_settings(plan: Plan) -> list[str]:
    """Describe what `export/` holds. A finished run is exported again if this changes."""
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
    """Load stored settings without their secrets, which may be rotated or unset by now."""
    return _reloaded(json.dumps(without_variables(settings)), Path.cwd())


@lru_cache(maxsize=4)
def _reloaded(text: str, cwd: Path) -> Config:
    """Load settings once, since OmegaConf is slow. `cwd` is in the cache's key for their relative paths."""
    return frozen(reload_config(json.loads(text)))


def _without_pending(checkpoint: Manifest) -> Manifest:
    pending = rollout_files(checkpoint)
    files = {name: entry for name, entry in checkpoint.files.items() if name not in pending}
    return replace(checkpoint, files=files, sampled_through=None)
