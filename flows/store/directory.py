"""A `RunDirectory` knows the files of one run, and who may write them."""

import errno
import logging
import os
import re
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import public_settings
from flows.process.errors import RunFailed
from flows.store import checksums, durable
from flows.store.checkpoints import Checkpoints
from flows.store.copies import Copies, as_lines
from flows.store.journal import Journal
from flows.store.metadata import FORMAT_VERSION, SETTINGS_VERSION, Metadata
from flows.store.upgrade import unlisted_export_damage, upgrade_metadata, upgrade_plan, upgrade_settings
from stages.images.store import IMAGE_FEATURES, IMAGES, ImageStore

MARKER, SETTINGS, COPIES = "run.json", "config.yaml", "copies"  # the marker alone makes a folder a run directory
LOGS = ("metrics.jsonl", "steps.jsonl", "health.jsonl")
OUR_FILES = (SETTINGS, "plan.json", *LOGS, "report.html", "trace.json", "doctor.json")
OUR_FOLDERS = ("journal", "checkpoints", "export", "samples", "code", "profiles", IMAGE_FEATURES, COPIES)
OUR_NAMES = (*OUR_FILES, *OUR_FOLDERS)
SHARED_FOLDERS = ("logs", "scores", "tokens", "tensorboard", "wandb", IMAGES)  # a run only adds to these
# Folders that were being filled or removed. The long number is the time at which one was made.
LEFTOVER = re.compile(r"(export|probe|sync\.\w+|episode-\d{6,}|\d{6,})\.(\d{19}|own|removed)\.partial")
DIGEST = re.compile(r"[0-9a-f]{32}")  # the name of an image
PARTIAL_IMAGE = re.compile(rf"{DIGEST.pattern}\.[0-9a-f]{{16}}\.partial")
DISK_FULL = "\nThe disk is full. Nothing that was stored is damaged: free some space."
_parsed = lru_cache(maxsize=4)(yaml.safe_load)  # a launch asks several times, and PyYAML is slow
CONFIGS = ("config.json", "adapter_config.json")  # one of these makes a folder a model
# What a loader would take for a part of the new model, if an export with no list had left it.
MODEL_FILE = re.compile(r"(adapter_)?(config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?)")
log = logging.getLogger("rota")


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.journal = Journal(self.path / "journal")
        self.checkpoints = Checkpoints(self.path / "checkpoints", lambda: self.metadata().rescaled)
        self.metrics = durable.JsonLines(self.path / "metrics.jsonl")
        self.steps = durable.JsonLines(self.path / "steps.jsonl", durable=False)
        self.health = durable.JsonLines(self.path / "health.jsonl")
        self.copies = Copies(self.path / COPIES, self.metrics)
        self.export = self.path / "export"
        self.images = ImageStore(self.path / IMAGES)
        self._superseded: Path | None = None

    @property
    def exists(self) -> bool:
        """Return whether there is a `run.json`. `metadata` refuses one that is not valid."""
        return os.path.exists(self.path / MARKER)

    @property
    def has_work(self) -> bool:
        """Return whether any kind of work is stored, since the other kinds may have been left out of a copy."""
        metadata = self.metadata()
        if not self.exists or metadata.forking:  # a copy that was cut off is made again
            return False
        traces = (self.journal.episodes(), self.checkpoints.folders(), self.metrics.path.exists(), self.copies.files())
        return any(traces) or bool(metadata.baseline or metadata.finished or metadata.export_files)

    def require_marker(self) -> None:
        if not self.exists:
            problem = f"'{self.path}' is not a run directory: it lacks {MARKER}."
            raise Refusal(f"{problem} {self._how_to_restore()}".strip())
        self.require_free()

    def require(self) -> None:
        """Refuse, for a command that only reads, a directory whose settings, plan or results are not whole."""
        self.require_marker()
        again = "Resuming the run writes it again, even if the run is finished."
        if not self.has_plan():
            raise Refusal(f"'{self.path / 'plan.json'}' cannot be read. {again}")
        for file in self._repairs()[1]:
            if file.exists() or file.parent == self.path:  # samples may be removed for their size
                raise Refusal(f"'{file}' cannot be read: it is damaged or missing. {again}")

    def require_free(self) -> None:
        """Refuse a folder in which a run would overwrite what it did not write."""
        if os.path.lexists(self.path) and not os.path.isdir(self.path):
            raise Refusal(f"runtime.output_dir is '{self.path}', which is a file. Name a folder.")
        if self.exists:
            if self.has_work or (self.path / SETTINGS).exists():
                self._settings_text()
        elif taken := [name for name in OUR_NAMES if os.path.lexists(self.path / name)]:
            raise Refusal(
                f"'{self.path}' is not a run directory, since it lacks {MARKER}, but it holds {', '.join(taken)}, "
                "which a run would overwrite.\n"
                f"{self._how_to_restore() or 'Choose another runtime.output_dir.'}"
            )
        for name in (*OUR_NAMES, *SHARED_FOLDERS):
            kind, is_right = ("file", os.path.isfile) if name in OUR_FILES else ("folder", os.path.isdir)
            if os.path.lexists(self.path / name) and not is_right(self.path / name):
                raise Refusal(f"'{self.path / name}' is not a {kind}, and a run needs one there. Move it away.")

    def require_still_there(self) -> None:
        if not self.exists:
            raise RunFailed(
                f"The run directory was removed or moved while the run went on: '{self.path / MARKER}' is gone. "
                f"If it was moved, resume it in its new place. {self._how_to_restore()}".strip()
            )

    def plan(self) -> dict[str, Any]:
        return upgrade_plan(checksums.parse_json(self.path / "plan.json"))

    def has_plan(self) -> bool:
        try:
            return "workflow" in self.plan()
        except checksums.Damaged:
            return False

    def metadata(self) -> Metadata:
        if not self.exists:
            return Metadata()
        try:
            content = checksums.parse_json(self.path / MARKER)
            version = content.get("format")
            if type(version) is not int or version < 1:
                raise checksums.Damaged(f"its format is {version!r:.40}, not {FORMAT_VERSION}")
            if version > FORMAT_VERSION:
                raise Refusal(
                    f"'{self.path / MARKER}' has format {version}, which is newer than this Rota. Upgrade Rota."
                )
            checksums.verify(content)
            return upgrade_metadata(content, self.path / SETTINGS)
        except checksums.Damaged as damage:
            problem = f"'{self.path / MARKER}' is damaged, or is not Rota's: {damage}. So this is not a run directory."
            raise Refusal(f"{problem}\n{self._how_to_restore() or 'Choose another runtime.output_dir.'}") from None

    def record_metadata(self, **fields: Any) -> None:
        self._write_metadata(replace(self.metadata(), **fields))

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = deepcopy(_parsed(self._settings_text()))
        upgrade_settings(settings, self.metadata())
        return settings

    def record_settings(self, config: Config, metadata: Metadata | None = None) -> None:
        """Store the settings and `metadata` in one write. `config.yaml` is at each moment absent or up to date."""
        text = yaml.safe_dump(public_settings(config), sort_keys=False, allow_unicode=True)
        file, before = self.path / SETTINGS, self.metadata()
        if file.exists() and before.settings != text:
            self._write_metadata(before)  # until now the file may have been their only copy
            file.unlink()
        self._write_metadata(replace(metadata or before, settings=text, settings_version=SETTINGS_VERSION))
        durable.write_file(file, text)

    def finished_episodes(self) -> int:
        return len(self.finished_rows())

    def finished_rows(self) -> list[dict[str, Any]]:
        """Return the metrics of the finished episodes, from the copies where `metrics.jsonl` is damaged."""
        return self._compare_with_copies()[0]

    def repair_if_damaged(self) -> None:
        """Repair a finished run. One that is whole is neither locked nor written to."""
        if self._repairs()[1]:
            with self.locked(), self.writing():
                self.repair()

    def repair(self) -> None:
        """Write again what is damaged among the settings, metrics, samples and steps. What was there is kept."""
        rows, fixes = self._repairs()
        for file, content in fixes.items():
            if os.path.lexists(file):
                kept = self.supersede(file)
                log.warning("%s was damaged or edited, and is written again. What it held is in %s.", file, kept)
            else:
                log.warning("%s was missing, and is written again.", file)
            durable.write_file(file, content)
        self.copies.drop_after(len(rows))

    def supersede(self, entry: Path, name: str | None = None) -> Path:
        """Move what a run can no longer use, but must not delete, out of the way."""
        kept = self._place_among_superseded(name or str(entry.relative_to(self.path)))
        shutil.move(entry, kept)
        return kept

    def keep_superseded_copy(self, file: Path) -> Path:
        kept = self._place_among_superseded(file.name)
        durable.write_file(kept, file.read_bytes())
        return kept

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a write that fails before the run starts into a `Refusal`."""
        try:
            yield
        except OSError as error:
            advice = DISK_FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
            raise Refusal(f"The run directory '{self.path}' cannot be written: {error}.{advice}") from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the directory. The kernel holds the lock, so it ends with its owner however that ends."""
        lock = FileLock(self.path / ".lock", thread_local=False)
        with self.writing():
            durable.make_folder(self.path)
            try:
                lock.acquire(timeout=1)
            except Timeout:
                owner = "another process"
                with suppress(OSError):
                    owner = (self.path / ".owner").read_text(errors="replace")
                raise Refusal(f"'{self.path}' is in use by {owner}. Stop that run, or choose another folder.") from None
        try:
            with self.writing():
                self.clear_leftovers()  # first, since they may be what fills the disk
                durable.write_file(self.path / ".owner", f"process {os.getpid()} on {socket.gethostname()}")
                self._try_renaming_a_folder()
            yield
        finally:
            lock.release()

    def drop_what_cannot_be_replayed(self, restored: int) -> None:
        """Set aside the episodes after a gap in the journal, whose weights can no longer be had."""
        rows, journalled = self.metrics.read(), self.journal.episodes()
        gap = next((row["episode"] for row in rows[restored:] if row["episode"] not in journalled), None)
        if gap is None:
            return
        kept = self.keep_superseded_copy(self.metrics.path)
        log.warning(
            "No checkpoint or journal holds episode %d, so the run goes on from there. See %s.", gap, kept.parent
        )
        for episode in (episode for episode in journalled if episode > gap):
            self.supersede(self.journal.path(episode), f"journal-{episode:06d}")
        self.copies.drop_after(gap - 1)
        durable.write_file(self.metrics.path, as_lines(rows[: gap - 1]))

    def clear_leftovers(self) -> None:
        for folder in (self.path, self.checkpoints.folder, self.journal.folder) if self.exists else ():
            for leftover, _ in durable.named(folder, LEFTOVER):
                shutil.rmtree(leftover, ignore_errors=True)
        for leftover, _ in durable.named(self.images.folder, PARTIAL_IMAGE) if self.exists else ():
            leftover.unlink(missing_ok=True)

    def image_digests(self) -> list[str]:
        return [file.name for file, _ in durable.named(self.images.folder, DIGEST) if file.is_file()]

    def _settings_text(self) -> str:
        """Return `config.yaml`, checked against the marker's copy. If the file is missing, return that copy."""
        file, written = self.path / SETTINGS, self.metadata().settings
        if written is not None and not file.exists():
            return written
        try:
            text = file.read_bytes().decode(errors="replace")
        except OSError as error:
            raise Refusal(f"'{file}' cannot be read: {error.strerror}.") from error
        if written is not None and text != written:
            raise Refusal(
                f"'{file}' is not as the run wrote it: it was edited, or is damaged.\n"
                f"To change a setting, give it as an override: python -m flows.resume RUN_DIR key=value\n"
                f"Move {SETTINGS} away first, and it is written again from {MARKER}."
            )
        if written is None:
            raise Refusal(
                f"'{file}' is cut short or damaged. Restore it from a copy.\n"
                "To change a setting, do not edit it but give an override: python -m flows.resume RUN_DIR key=value"
            )
        return text

    def _write_metadata(self, metadata: Metadata) -> None:
        for place in (self.path, self.copies.folder):
            checksums.write_json(place / MARKER, durable.finite(metadata.as_json()))

    def _how_to_restore(self) -> str:
        copy = self.copies.folder / MARKER
        return f"If it was one, put '{copy}' in the place of {MARKER}." if copy.is_file() else ""

    def _compare_with_copies(self) -> tuple[list[dict[str, Any]], dict[Path, bytes]]:
        saved = max((manifest.episode for manifest in self.checkpoints.manifests()), default=0)
        return self.copies.compare(at_least=saved)

    def _repairs(self) -> tuple[list[dict[str, Any]], dict[Path, bytes]]:
        rows, fixes = self._compare_with_copies()
        steps, is_whole = self.steps.salvage()
        if not is_whole:
            fixes[self.steps.path] = as_lines(steps)
        if not (self.path / SETTINGS).exists():
            fixes[self.path / SETTINGS] = self._settings_text().encode()
        return rows, fixes

    def _place_among_superseded(self, name: str) -> Path:
        if self._superseded is None or os.path.lexists(self._superseded / name):
            self._superseded = self.path / f"superseded-{time.time_ns()}"
        durable.make_folder((self._superseded / name).parent)
        return self._superseded / name

    def _try_renaming_a_folder(self) -> None:
        """Refuse a mount that cannot rename a folder, which would otherwise show only at the first checkpoint."""
        made = time.time_ns()
        first, second = (self.path / f"probe.{number}{durable.TEMPORARY}" for number in (made, made + 1))
        try:
            first.mkdir()
            (first / f"file{durable.TEMPORARY}").touch()
            try:
                durable.rename(first, second)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise Refusal(
                    f"The file system of '{self.path}' cannot rename a folder ({error.strerror}), and checkpoints are "
                    "committed that way. Put runtime.output_dir on one that can, such as a disk, NFS or Lustre."
                ) from error
        finally:
            for folder in (first, second):
                shutil.rmtree(folder, ignore_errors=True)


def replace_export(directory: RunDirectory, temporary: Path) -> None:
    """Replace the export. `CONFIGS` go first and come last, so that half of an export is never taken for a model."""
    export = directory.export
    names = [str(file.relative_to(temporary)) for file in temporary.rglob("*") if file.is_file()]
    for name in names:
        durable.sync(temporary / name)
    new, old = checksums.digests(temporary, names), directory.metadata().export_files or {}
    in_the_way = {*old, *new, *(file.name for file, _ in durable.named(export, MODEL_FILE))}
    present = [name for name in in_the_way if os.path.lexists(export / name)]
    for name, found in checksums.digests(export, sorted(present, key=lambda name: name not in CONFIGS)).items():
        if found and found in (old.get(name), new.get(name)):
            (export / name).unlink()
        else:
            kept = directory.supersede(export / name)
            log.warning("export/%s is not known to be what the run wrote. It is kept as %s.", name, kept)
    directory.record_metadata(export_files=new)
    durable.move_into(temporary, export, last=CONFIGS)


def export_damage(directory: RunDirectory) -> str:
    export, written = directory.export, directory.metadata().export_files
    if written is None:
        return unlisted_export_damage(export, CONFIGS)
    if (export / "README.md").is_file():  # the model card is there to be edited
        written = {name: digest for name, digest in written.items() if name != "README.md"}
    found = checksums.digests(export, written)
    return next((f"{export / name} is missing or has changed" for name in written if found[name] != written[name]), "")
