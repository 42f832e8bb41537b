"""`Mentions` tells which of the files beside a user's code that code imports or names, without running it."""

import ast
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

# Code that has one of these words can find the files beside it.
FINDS_ITS_FOLDER = {"__file__", "__path__", "__spec__", "resources", "pkgutil", "getfile", "getsourcefile", "dotenv"}
# Code that has one of these words can import a module whose name it works out as it runs.
IMPORTS_BY_NAME = {"import_module", "__import__", "spec_from_file_location", "run_path", "run_module", "iter_modules"}


class Mentions:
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
        """Return whether the code may import this file or folder."""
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
