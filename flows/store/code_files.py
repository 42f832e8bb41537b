"""This module chooses which of the files beside a user's code are copied with it."""

import ast
import os
import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from flows.store.directory import MARKER, OUR_NAMES, SETTINGS, SHARED_FOLDERS

MOST_BYTES, MOST_FILES = 64 * 2**20, 1000  # of data, for one folder of code
# These may hold secrets: hidden files, logs, Prefect's own files, and keys.
PRIVATE = re.compile(
    r"\..*|logs?|wandb|.*\.log(\.\d+)?|nohup\.out|slurm-.*\.(out|err)|prefect\.(db.*|toml)|rota-serve-.*"
    r"|id_(rsa|ecdsa|ed25519)|.*\.(env|pem|key)|(.*[_-])?(secrets?|credentials?|token|passwords?|api[_-]?keys?)(\..*)?",
    re.I,
)
# Code that has one of these words can find the files beside it.
FINDS_ITS_FOLDER = {"__file__", "__path__", "__spec__", "resources", "pkgutil", "getfile", "getsourcefile", "dotenv"}
# Code that has one of these words can import a module whose name it works out as it runs.
IMPORTS_BY_NAME = {"import_module", "__import__", "spec_from_file_location", "run_path", "run_module", "iter_modules"}


@dataclass
class Selection:
    copied: list[Path] = field(default_factory=list)
    too_large: list[Path] = field(default_factory=list)  # files and whole folders, which are linked to
    linked: list[Path] = field(default_factory=list)  # what the code may open, but the run must not store


class Mentions:
    """`Mentions` tells which files some code imports or names, without running it."""

    def __init__(self) -> None:
        self._words: set[str] = set()  # identifiers
        self._modules: set[str] = set()
        self._names: set[str] = set()  # the parts of each text, if it is taken for a path
        self._patterns: set[str] = set()  # such as `*.txt`

    @property
    def finds_its_folder(self) -> bool:
        return bool(FINDS_ITS_FOLDER & self._words)

    def add(self, file: Path) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # importing the file gives them
                tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):  # nothing can import it
            return
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                self._words.add(node.id)
            elif isinstance(node, ast.Attribute):
                self._words.add(node.attr)
            elif isinstance(node, ast.Import):
                self._add_imports([alias.name for alias in node.names])
            elif isinstance(node, ast.ImportFrom):
                self._add_imports([node.module or "", *(alias.name for alias in node.names)])
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._add_text(node.value)

    def imports(self, entry: Path) -> bool:
        is_module = entry.suffix in (".py", ".so") or (entry / "__init__.py").is_file()
        if is_module and IMPORTS_BY_NAME & self._words:
            return True
        return (is_module or entry.is_dir()) and entry.name.partition(".")[0] in self._modules

    def reads(self, entry: Path) -> bool:
        """Return whether the code names this file or folder, and can find it beside itself."""
        is_named = entry.name in self._names or any(fnmatchcase(entry.name, pattern) for pattern in self._patterns)
        return is_named and self.finds_its_folder

    def _add_imports(self, names: list[str]) -> None:
        parts = {part for name in names for part in name.split(".")}
        self._modules |= parts
        self._words |= parts
        if "dotenv" in parts:
            self._names.add(".env")  # it looks for that file beside the code that calls it

    def _add_text(self, text: str) -> None:
        for part in text.split("/"):
            self._names.add(part)
            if "*" in part and part.strip("*."):
                self._patterns.add(part)


def select(folder: Path, run_path: Path, starts: Collection[Path]) -> Selection:
    """Choose among the entries of `folder`, by what the files in `starts` use. With none, the folder is a package.

    A loose file's folder is often the working folder, most of which has nothing to do with the code.
    """
    entries, mentions, selection = _listed(folder, run_path), Mentions(), Selection()
    used = _used(entries, run_path, starts or entries, mentions)
    data = []
    for entry in _parts(used, run_path):
        if _is_private(entry):
            selection.linked.append(entry)
        elif entry.is_file() and entry.suffix in (".py", ".so"):
            selection.copied.append(entry)
        else:
            data.append(entry)
    _add_data(selection, data, run_path)
    if mentions.finds_its_folder:  # it may work out a file's name as it runs
        selection.linked += [entry for entry in entries if entry not in used]
    selection.linked = [entry for entry in selection.linked if not _is_private(entry) or mentions.reads(entry)]
    return selection


def _used(entries: list[Path], run_path: Path, starts: Collection[Path], mentions: Mentions) -> list[Path]:
    """Return `starts` and the entries that their code imports or names, also by way of one another."""
    used: list[Path] = []
    new = sorted(starts)
    while new:
        used += new
        for entry in _parts(new, run_path):
            if entry.suffix == ".py" and entry.is_file() and not _is_private(entry):
                mentions.add(entry)
        unused = [entry for entry in entries if entry not in used]
        new = [entry for entry in unused if mentions.imports(entry) or mentions.reads(entry)]
    return used


def _parts(entries: list[Path], run_path: Path) -> Iterator[Path]:
    """Yield each entry, or its own entries if it is a folder with Python files."""
    for entry in entries:
        if entry.is_dir() and not entry.is_symlink() and next(entry.glob("**/*.py"), None):
            yield from _parts(_listed(entry, run_path), run_path)
        else:
            yield entry


def _is_private(entry: Path) -> bool:
    if entry.name.startswith(".") or not os.access(entry, os.R_OK):
        return True
    return entry.suffix != ".py" and bool(PRIVATE.fullmatch(entry.name))


def _add_data(selection: Selection, entries: list[Path], run_path: Path) -> None:
    """Add files and whole folders, smallest first, as far as the limits allow."""
    bytes_left, files_left = MOST_BYTES, MOST_FILES
    for size, files, private, entry in sorted((*_measure(entry, run_path), entry) for entry in entries):
        if size <= bytes_left and len(files) <= files_left:
            selection.copied += files
            selection.linked += private
            bytes_left, files_left = bytes_left - size, files_left - len(files)
        else:
            selection.too_large.append(entry)


def _measure(entry: Path, run_path: Path) -> tuple[int, list[Path], list[Path]]:
    """Return the size and the files of `entry`, and its private files. A huge folder is not read past the limits."""
    files: list[Path] = []
    private: list[Path] = []
    seen: set[Path] = set()  # links may lead in a circle
    size, pending = 0, [entry]
    while pending and size <= MOST_BYTES and len(files) <= MOST_FILES:
        path = pending.pop()
        if len(seen) > MOST_FILES:
            return MOST_BYTES + 1, files, private
        if _is_private(path):
            private.append(path)
        elif path.is_dir() and path.resolve() not in seen:
            seen.add(path.resolve())
            pending += _listed(path, run_path)
        elif path.is_file():
            size += path.stat().st_size
            files.append(path)
    return size, files, private


def _listed(folder: Path, run_path: Path) -> list[Path]:
    """List `folder` without hidden folders, caches, environments and what runs have written."""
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
