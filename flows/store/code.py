"""Copies the user's own stages and rewards into the run directory, where the workers of every node find them.

The marker lists what was copied. No code is ever deleted: a copy that has to go moves to `superseded-...`.
"""

import hashlib
import importlib.util
import itertools
import logging
import os
import shutil
from pathlib import Path

from conf.errors import Refusal
from conf.from_python import INSTALLED, OWN_PACKAGES
from conf.schema import Config
from flows.store import durable
from flows.store.code_files import MOST_BYTES, MOST_FILES, select
from flows.store.directory import RunDirectory
from flows.store.handed_over import DATA_FOLDER, data_from_python, restore_from_python
from stages.worker.digests import digest

LINK = "link"  # in the list, in place of a checksum
log = logging.getLogger("rota")


class Shipment:
    """`__init__` refuses an edited copy; only `ship` writes. Modules are importable with `code/` on the path."""

    def __init__(self, config: Config, directory: RunDirectory) -> None:
        self.references: dict[str, str] = {}  # from each to the one that workers use
        self._directory, self._folder = directory, directory.path / "code"
        self._listed: dict[str, str] = directory.metadata().get("code", {})
        self._copies: dict[Path, Path] = {}  # from the place in `code/` to the original
        self._links: dict[Path, Path] = {}
        self._homes: dict[Path, Path] = {}  # from a folder in `code/` to the user's
        self._reads: dict[str, list[tuple[Path, set[Path]]]] = {}  # the folders and first files of each reference
        self._starts: dict[tuple[Path, Path], set[Path]] = {}  # the files that settings name, by folder and home
        references = sorted(set(code_references(config).values()))
        files = [Path(place) for place in map(_place, references) if place.endswith(".py")]
        self._in_use = {file.resolve().parent for file in files if self._is_a_copy(file)}
        for reference in references:
            self._add(reference)
        for (source, home), starts in self._starts.items():
            self._add_folder(source, home, starts)
        for file in data_from_python(config):
            self._copies[self._folder / DATA_FOLDER / file.parent.name / file.name] = file
        for target, source in self._copies.items():
            self._refuse_an_edit(target, source)

    def edited(self) -> list[Path]:
        """The originals that differ from what the run copied at its last start."""
        known = {source: self._listed.get(self._name(target)) for target, source in self._copies.items()}
        return [source for source, listed in known.items() if listed not in (None, LINK) and digest(source) != listed]

    def files_of(self, reference: str) -> set[Path]:
        """Return the originals that are copied for `reference`: its own file, and what that imports or reads."""
        selections = [select(folder, self._directory.path, starts) for folder, starts in self._reads.get(reference, ())]
        return {file for selection in selections for file in selection.copied}

    def ship(self) -> None:
        listed = dict(self._listed)
        for name in self._listed:
            target = self._folder / name
            if target not in self._copies and self._home_of(target) in self._homes:
                self._clear(target)
                del listed[name]
        for target, source in self._copies.items():
            listed[self._name(target)] = self._copy(source, target)
        for target, source in self._links.items():
            self._make_room_for(target)
            self._clear(target)
            target.symlink_to(source)
            listed[self._name(target)] = LINK
        if listed != self._listed:
            self._directory.record_metadata(code=listed)

    def _add(self, reference: str) -> None:
        place = _place(reference)
        if not place.endswith(".py"):
            self._add_module(reference, place.split(".")[0])
        elif Path(place).is_file() and not self._is_a_copy(Path(place)):
            file = Path(place)
            homes = (self._folder / f"files-{number}" for number in itertools.count())
            free = (home for home in homes if not any(used.is_relative_to(home.resolve()) for used in self._in_use))
            home = next(home for home in free if self._homes.get(home, file.parent) == file.parent)
            self._add_file(reference, file, home)
            self.references[reference] = f"{home / file.name}:{reference.rpartition(':')[2]}"

    def _add_module(self, reference: str, name: str) -> None:
        spec = importlib.util.find_spec(name) if name.isidentifier() and name not in OWN_PACKAGES else None
        if spec is None:
            return
        for root in spec.submodule_search_locations or ():
            if not root.startswith(INSTALLED) and not self._is_a_copy(Path(root)):
                self._homes[self._folder / name] = Path(root)
                self._starts[Path(root), self._folder / name] = set()
                self._reads.setdefault(reference, []).append((Path(root), set()))
        origin = str(spec.origin)
        is_one_file = spec.has_location and not spec.submodule_search_locations
        if is_one_file and not origin.startswith(INSTALLED) and not self._is_a_copy(Path(origin)):
            self._add_file(reference, Path(origin), self._folder)

    def _add_file(self, reference: str, file: Path, home: Path) -> None:
        self._reads[reference] = [(file.parent, {file})]
        self._homes[home] = file.parent
        self._starts.setdefault((file.parent, home), set()).add(file)

    def _add_folder(self, source: Path, home: Path, starts: set[Path]) -> None:
        selection = select(source, self._directory.path, starts)
        self._copies |= {home / file.relative_to(source): file for file in selection.copied}
        linked = [*selection.too_large[:MOST_FILES], *selection.linked[:MOST_FILES]]
        linked = [entry for entry in linked if not self._folder.is_relative_to(entry)]  # no circles
        self._links |= {home / entry.relative_to(source): entry.absolute() for entry in linked}
        if names := [str(entry.relative_to(source)) for entry in selection.too_large]:
            log.warning(
                "Only %d MiB in %d data files are copied with the code in %s. Up to %d more files and folders are "
                "linked to, so a worker can read them only if its node sees that folder: %s%s.",
                *(MOST_BYTES >> 20, MOST_FILES, source, MOST_FILES, ", ".join(names[-5:])),
                f" and {len(names) - 5} more" if len(names) > 5 else "",
            )

    def _refuse_an_edit(self, target: Path, source: Path) -> None:
        written = self._listed.get(self._name(target))
        if target.suffix != ".py" or not written or digest(target) in (None, written):
            return
        if not source.read_bytes().startswith(target.read_bytes().rstrip(b"\0")):  # a crash only cuts a copy short
            raise Refusal(
                f"'{target}' has changed since the run copied it from '{source}', and would be overwritten.\n"
                "Make the edit in the original and remove the copy, or name the copy in place of the original."
            )

    def _copy(self, source: Path, target: Path) -> str:
        content = source.read_bytes()
        checksum = hashlib.sha256(content).hexdigest()
        self._make_room_for(target)
        if target.is_symlink() or digest(target) != checksum:
            self._clear(target, replaced=True)
            temporary = durable.temporary_of(target)
            temporary.write_bytes(content)
            shutil.copymode(source, temporary)
            os.replace(temporary, target)
        if target.suffix == ".py":
            Path(importlib.util.cache_from_source(str(target))).unlink(missing_ok=True)  # it may be damaged
        return checksum

    def _clear(self, target: Path, replaced: bool = False) -> None:
        if not os.path.lexists(target) or not self._is_a_copy(target.parent):  # a link may lead out of `code/`
            return
        written = self._listed.get(self._name(target))
        if target.is_symlink() and written == LINK:
            target.unlink()
        elif written is None and _is_an_empty_tree(target):  # its files have been moved away
            shutil.rmtree(target)
        elif written is None or digest(target) != written:
            kept = self._directory.supersede(target)
            log.warning("%s is not known to be what the run copied there. It is kept as %s.", target, kept)
        elif replaced and target.suffix != ".py":  # older data
            target.unlink()
        else:
            self._directory.supersede(target)

    def _make_room_for(self, target: Path) -> None:
        """Nothing may be written through a link, which leads into the user's own folders."""
        for parent in reversed(target.parents[: len(target.relative_to(self._folder).parts) - 1]):
            if parent.is_symlink() or parent.is_file():
                self._clear(parent)
        target.parent.mkdir(parents=True, exist_ok=True)

    def _home_of(self, target: Path) -> Path:
        first = self._folder / target.relative_to(self._folder).parts[0]
        return first if first in self._homes or first.name.startswith(("files-", DATA_FOLDER)) else self._folder

    def _is_a_copy(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self._folder.resolve())

    def _name(self, target: Path) -> str:
        return str(target.relative_to(self._folder))


def code_references(config: Config) -> dict[str, str]:
    """By the settings that hold them."""
    workflow = config.workflow
    references = {f"workflow.stages.{name}.op": stage.op for name, stage in workflow.stages.items()}
    references |= {f"workflow.eval.{name}.op": stage.op for name, stage in workflow.eval.items()}
    references |= {f"models.{name}.function": model.function or "" for name, model in config.models.items()}
    references["algorithm.loss"] = config.algorithm.loss
    references |= {f"rollout.tools[{index}]": tool for index, tool in enumerate(config.rollout.tools)}
    references |= {"rollout.environment": config.rollout.environment or "", "rollout.agent": config.rollout.agent or ""}
    return {key: reference for key, reference in references.items() if _place(reference)}


def check_originals(config: Config, directory: RunDirectory) -> None:
    """Points to the run's copy of a file that is gone. What a program handed over is taken from that copy."""
    restore_from_python(config, directory)
    for key, reference in code_references(config).items():
        place, _, name = reference.rpartition(":")
        copies = [home / Path(place).name for home in sorted(directory.path.glob("code/files-*"))]
        if place.endswith(".py") and not Path(place).exists() and (copy := next(filter(Path.is_file, copies), None)):
            setting = key.partition("[")[0]
            raise Refusal(f"'{place}' is gone. Name its new place, or the run's copy of it: {setting}={copy}:{name}")


def _is_an_empty_tree(path: Path) -> bool:
    return all(entry.is_dir() and not entry.is_symlink() for entry in (path, *path.rglob("*")))


def _place(reference: str) -> str:
    return reference.rpartition(":")[0]
