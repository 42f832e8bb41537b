"""Which of the files beside a user's code are copied with it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from flows.store.directory import OUR_NAMES, SHARED_FOLDERS
from flows.store.marker import MARKER, SETTINGS

MOST_BYTES, MOST_FILES = 64 * 2**20, 1000  # of data, for one folder of code


@dataclass
class Selection:
    copied: list[Path] = field(default_factory=list)
    too_large: list[Path] = field(default_factory=list)  # files and whole folders, which are linked to
    private: list[Path] = field(default_factory=list)  # hidden or unreadable files, which are linked to too


def select(folder: Path, run_path: Path, is_package: bool) -> Selection:
    """All Python files of the folder and its packages, and then other files and whole folders, smallest first."""
    selection, sized = Selection(), []
    for entry in _entries(folder, run_path, is_package):
        if entry.is_file() and (entry.name.startswith(".") or not os.access(entry, os.R_OK)):
            selection.private.append(entry)  # such as `.env`, whose secrets must not be stored
        elif entry.is_file() and entry.suffix == ".py":
            selection.copied.append(entry)
        else:
            sized.append((*_measure(entry, run_path), entry))
    bytes_left, files_left = MOST_BYTES, MOST_FILES
    for size, files, entry in sorted(sized):
        if size <= bytes_left and len(files) <= files_left:
            selection.copied += files
            bytes_left, files_left = bytes_left - size, files_left - len(files)
        else:
            selection.too_large.append(entry)
    return selection


def _entries(folder: Path, run_path: Path, is_package: bool) -> Iterator[Path]:
    for entry in _listed(folder, run_path):
        has_modules = entry.is_dir() and next(entry.glob("**/*.py" if is_package else "__init__.py"), None)
        if has_modules and not entry.is_symlink():
            yield from _entries(entry, run_path, True)
        else:
            yield entry


def _measure(entry: Path, run_path: Path) -> tuple[int, list[Path]]:
    """Stops once a limit is passed, so a huge folder costs no more than a small one."""
    files: list[Path] = []
    seen: set[Path] = set()  # links may lead in a circle
    size, pending = 0, [entry]
    while pending and size <= MOST_BYTES and len(files) <= MOST_FILES:
        path = pending.pop()
        if len(seen) > MOST_FILES:
            return MOST_BYTES + 1, files
        if path.is_dir() and path.resolve() not in seen:
            seen.add(path.resolve())
            pending += _listed(path, run_path)
        elif path.is_file() and not path.name.startswith(".") and os.access(path, os.R_OK):
            size += path.stat().st_size
            files.append(path)
    return size, files


def _listed(folder: Path, run_path: Path) -> list[Path]:
    """Without what is never code or data: hidden folders, caches, environments and what runs have written."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return []
    entries = sorted(folder.iterdir())
    if _holds_a_run(folder, run_path):
        ours = (MARKER, *OUR_NAMES, *SHARED_FOLDERS)
        entries = [entry for entry in entries if entry.name not in ours and not entry.name.startswith("superseded-")]
    return [entry for entry in entries if os.path.isfile(entry) or _is_plain_folder(entry, run_path)]


def _is_plain_folder(entry: Path, run_path: Path) -> bool:
    if not os.path.isdir(entry) or entry.name.startswith(".") or entry.name == "__pycache__":
        return False
    is_environment = os.path.exists(entry / "pyvenv.cfg") or os.path.exists(entry / "conda-meta")
    return not is_environment and not _holds_a_run(entry, run_path) and os.access(entry, os.R_OK | os.X_OK)


def _holds_a_run(folder: Path, run_path: Path) -> bool:
    return folder.resolve() == run_path.resolve() or all(os.path.exists(folder / name) for name in (MARKER, SETTINGS))
