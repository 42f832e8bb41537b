"""`Watched` knows the user's files that a trial has read, and waits until one of them changes."""

import glob
import importlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from conf.catalog import CONF_DIR
from conf.from_python import DATA_KEY, INSTALLED, settings_that_match
from conf.keys import is_url, leaves
from conf.schema import Config
from flows.store.code import Shipment, code_references
from flows.store.directory import RunDirectory
from stages.user_code import forget_imported_files

Stamp = tuple[int, int, int] | None  # None for a file that is not there
Stamps = frozenset[tuple[Path, Stamp]]
POLL_S = 0.05
RENAME_S = 1.0  # for an editor that has moved a file away to put the new one in its place
MOST_NAMED = 6


class Watched:
    """The files are polled by their paths, so a save by rename and a network file system work like any other.

    A file's stamp is taken before it is read, so an edit during a trial starts the next one.
    """

    def __init__(self) -> None:
        self.files: dict[Path, Stamp] = {}
        self._modules: dict[Path, set[Path]] = {}  # those that each folder of code had before the trial
        self._is_noting = False
        self._has_hook = False

    @contextmanager
    def noting_opened_files(self) -> Iterator[None]:
        """Watch what is read meanwhile. Loaded settings no longer say which YAML files and rubrics they came from."""
        if not self._has_hook:
            sys.addaudithook(self._note_opening)
        self._is_noting = self._has_hook = True
        try:
            yield
        finally:
            self._is_noting = False

    def add_files_of(self, config: Config) -> None:
        self.of_code(config, code_references(config).values())
        self.of_data(config)
        self.of_rollouts(config)

    def of_code(self, config: Config, references: Iterable[str | None]) -> Stamps:
        """Watch the files of each `file.py:name` or `module:name`, with what they import or read beside them."""
        files, shipment = set(), Shipment(config, RunDirectory(os.devnull))
        for reference in filter(None, references):
            place = reference.rpartition(":")[0]
            files |= shipment.files_of(reference) | ({Path(place)} if place.endswith(".py") else set())
        return self._add(files)

    def of_data(self, config: Config) -> Stamps:
        sources = [source for _, source in leaves(settings_that_match(config, DATA_KEY))]
        files: list[Path] = []
        for source in filter(os.path.isabs, map(str, (*sources, config.data.chat_template))):
            pattern = f"{glob.escape(source)}/**" if os.path.isdir(source) else source
            found = [source] if os.path.isfile(source) else glob.glob(pattern, recursive=True)
            files += [Path(file) for file in found if os.path.isfile(file) and not file.endswith("~")]
        return self._add(file for file in files if not file.is_relative_to(CONF_DIR))

    def of_rollouts(self, config: Config) -> Stamps:
        rollout = config.rollout
        servers = [server for server in rollout.mcp_servers.values() if isinstance(server, dict) and "cwd" in server]
        named = [Path(server["cwd"], str(argument)) for server in servers for argument in server.get("args") or ()]
        of_servers = self._add(filter(os.path.isfile, named))
        environment = None if is_url(rollout.environment) else rollout.environment
        return of_servers | self.of_code(config, [*rollout.tools, environment, rollout.agent])

    def describe(self) -> str:
        names = sorted(file.name for file in self.files)
        more = f" and {len(names) - MOST_NAMED} more files" if len(names) > MOST_NAMED else ""
        return ", ".join(names[:MOST_NAMED]) + more

    def wait(self, also_new_modules: bool = False) -> list[Path]:
        """Return the files that have changed, once they are at rest. The next import then reads them anew.

        After a failure, a module that the code lacked may appear beside it, so `also_new_modules` counts those.
        """
        before = seen = dict(self.files)

        def look() -> dict[Path, Stamp]:
            new = [file for folder, known in self._modules.items() for file in _modules_in(folder) - known]
            return {file: _stamp(file) for file in (*self.files, *(new if also_new_modules else ()))}

        quiet_since = time.monotonic()
        while True:
            time.sleep(POLL_S)
            last, seen = seen, look()
            changed = [file for file, stamp in seen.items() if stamp != before.get(file)]
            if seen != last:
                quiet_since = time.monotonic()
            elif changed and (all(seen[file] for file in changed) or time.monotonic() - quiet_since > RENAME_S):
                break
        self.files = {file: seen[file] for file in self.files}
        self._modules = {folder: _modules_in(folder) for folder in self._modules}
        self._forget_modules(changed)
        return changed

    def _add(self, files: Iterable[Path]) -> Stamps:
        stamps = frozenset((file, self.files.setdefault(file, _stamp(file))) for file in files)
        for folder in {file.parent for file, _ in stamps if file.suffix == ".py"} - set(self._modules):
            self._modules[folder] = _modules_in(folder)
        return stamps

    def _note_opening(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._is_noting and isinstance(arguments[0], str | Path):
            file = Path(arguments[0]).absolute()
            is_the_users = not (str(file).startswith(INSTALLED) or file.is_relative_to(CONF_DIR))
            if is_the_users and file.suffix not in (".py", ".pyc") and os.path.isfile(file):
                self._add([file])

    def _forget_modules(self, changed: list[Path]) -> None:
        for file in (file for file in changed if file.suffix == ".py"):
            # Python takes its bytecode for fresh if the source has the same size and the same second.
            with suppress(OSError):
                os.unlink(importlib.util.cache_from_source(str(file)))
        own = {os.path.realpath(file) for file in self.files if file.suffix == ".py"}
        names = {Path(path).name for path in own} | {file.name for file in self.files}
        for name, module in list(sys.modules.items()):
            path = str(getattr(module, "__dict__", {}).get("__file__"))  # a lazy module would import for `getattr`
            if os.path.basename(path) in names and os.path.realpath(path) in own:
                del sys.modules[name]
        forget_imported_files()
        importlib.invalidate_caches()


def _modules_in(folder: Path) -> set[Path]:
    return set(folder.glob("[!.]*.py"))


def _stamp(file: Path) -> Stamp:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
