"""This module copies the user's own code into the run directory, where the workers of every node find it.

The marker lists what was copied. No code is ever deleted: a copy that has to go moves to `superseded-...`.
"""

import hashlib
import importlib.util
import itertools
import logging
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from conf import from_python
from conf.errors import Refusal
from conf.from_python import CODE_KEY, DATA_KEY, INSTALLED, OWN_PACKAGES, came_from_python, settings_that_match
from conf.keys import is_url, leaves
from conf.schema import Config
from flows.store import durable
from flows.store.code_files import MOST_BYTES, MOST_FILES, select
from flows.store.directory import RunDirectory
from stages.worker.record_format import digest

LINK = "link"  # in the list, in place of a checksum
DATA_FOLDER = "from-python"  # in `code/`, for the rows that a program handed over
log = logging.getLogger("rota")


class Shipment:
    """A `Shipment` refuses an edited copy as it is made, and writes only in `ship`. Modules import from `code/`."""

    def __init__(self, config: Config, directory: RunDirectory) -> None:
        self.references: dict[str, str] = {}  # from each `file.py:name` to the copy that workers import
        self._directory, self._folder = directory, directory.path / "code"
        self._listed: dict[str, str] = directory.metadata().code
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
        for file in (Path(str(source)) for _, source in leaves(settings_that_match(config, DATA_KEY))):
            if came_from_python(file) and file.is_file():
                self._copies[self._folder / DATA_FOLDER / file.parent.name / file.name] = file
        for target, source in self._copies.items():
            self._refuse_an_edit(target, source)

    def edited(self) -> list[Path]:
        """Return the originals that differ from what the run copied at its last start."""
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
        """Clear the way to `target`. Nothing may be written through a link, which leads into the user's folders."""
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
    """Return each `file.py:name` and `module:name` in the settings, by its key."""
    references = settings_that_match(config, CODE_KEY)
    for key in [key for key in references if key.endswith("rollout.tools")]:
        references |= {f"{key}[{index}]": tool for index, tool in enumerate(references.pop(key) or ())}
    return {key: one for key, one in references.items() if _place(one or "") and not is_url(one)}


def with_stored_objects(config: Config, directory: RunDirectory) -> Config:
    """Take what a program handed over from the run's copies, and refuse a file of code that is gone."""
    config = from_python.with_converted_objects(config, partial(_restored, directory.path / "code"))
    for key, reference in code_references(config).items():
        place, _, name = reference.rpartition(":")
        copies = _copies_of(place, directory)
        if copies and not Path(place).exists():
            setting = key.partition("[")[0]
            raise Refusal(
                f"'{place}' is gone. Name its new place, or the run's copy of it: {setting}={copies[0]}:{name}"
            )
    return config


def earlier_code_reference(directory: RunDirectory, reference: str, episode: int) -> str | None:
    """Return where the run will keep `file.py:name` as it was before `episode`, or None if it has no one copy of it."""
    place, _, name = reference.rpartition(":")
    copies = _copies_of(place, directory)
    return f"code/before-{episode:06d}-{copies[0].parent.name}/{copies[0].name}:{name}" if len(copies) == 1 else None


def keep_earlier_code(directory: RunDirectory, reference: str) -> None:
    """Copy the run's present code to where `earlier_code_reference` points, with the files beside it."""
    kept = (directory.path / _place(reference)).parent
    if not kept.exists():  # an earlier change at this episode has the older code
        home, temporary = kept.with_name(kept.name.split("-", 2)[2]), kept.with_suffix(durable.TEMPORARY)
        shutil.rmtree(temporary, ignore_errors=True)
        shutil.copytree(home, temporary, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        durable.rename(temporary, kept)


def _copies_of(place: str, directory: RunDirectory) -> list[Path]:
    copies = [home / Path(place).name for home in sorted(directory.path.glob("code/files-*"))]
    return [copy for copy in copies if place.endswith(".py") and copy.is_file()]


def _restored(code: Path, key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_restored(code, key, source) for source in value]
    place = str(value) if DATA_KEY.fullmatch(key) else _place(str(value))
    file = Path(place)
    if not came_from_python(file):
        return value
    for copy in (code / DATA_FOLDER / file.parent.name / file.name, *code.glob(f"files-*/{file.name}"), file):
        if (digest(copy) or "").startswith(file.parent.name.rpartition("-")[2]):
            return str(from_python.keep(copy, file.name)) + value.removeprefix(place)
    raise Refusal(
        f"{key} was handed over by a program, and its copy in '{code}' is missing or damaged.\n"
        f"Run that program again with this runtime.output_dir, or set {key} anew."
    )


def _is_an_empty_tree(path: Path) -> bool:
    return all(entry.is_dir() and not entry.is_symlink() for entry in (path, *path.rglob("*")))


def _place(reference: str) -> str:
    return reference.rpartition(":")[0]
