"""This module imports and calls the functions that settings name."""

import asyncio
import importlib
import importlib.util
import inspect
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from conf.errors import Refusal, suggest


def import_object(reference: str) -> Any:
    """Return the object named by `package.module:name` or `path/file.py:name`."""
    place, _, name = reference.rpartition(":")
    try:
        module = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        raise Refusal(f"Cannot import '{place}' for '{reference}': {_with_its_line(error)}") from error
    if not hasattr(module, name):
        public = [key for key in vars(module) if not key.startswith("_")]
        raise Refusal(f"'{place}' has no '{name}'. {suggest(name, public)}")
    return getattr(module, name)


def _with_its_line(error: Exception) -> str:
    """Describe an error with the last line of a module's body that led to it. A `SyntaxError` names its own."""
    text = f"{type(error).__name__}: {error}"
    bodies = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    if isinstance(error, SyntaxError) or not bodies:
        return text
    return f"{text} ({Path(bodies[-1].filename).name}, line {bodies[-1].lineno})"


def resolved(result: Any, runner: asyncio.Runner) -> Any:
    """Return what a user's function gave, after awaiting it in `runner` if the function is async."""
    return runner.run(asyncio.wait_for(result, None)) if inspect.isawaitable(result) else result


def forget_imported_files() -> None:
    _import_file.cache_clear()


@cache
def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"rota_user_{path.stem}", path)
    if not (spec and spec.loader):
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # the file may import its neighbours
    spec.loader.exec_module(module)
    return module
