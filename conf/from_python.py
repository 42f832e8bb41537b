"""This module stores the data and functions that a program hands over as files, which are then like any others.

The files last as long as this process. A run keeps its own copies, from which a resume makes them again.
"""

import base64
import hashlib
import io
import json
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from conf.errors import Refusal
from conf.keys import as_of_the_run, with_settings
from conf.schema import Config
from conf.schema.setting import values_of

PREFIX = "rota-from-python-"
INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), sysconfig.get_path("stdlib"))
OWN_PACKAGES = ("conf", "flows", "stages")
DATA_KEY = re.compile(r"(runtime|tasks\.[^.]+)\.(eval_)?data_path|runtime\.eval_sets\.[^.]+")
CODE_KEY = re.compile(
    r"models\.[^.]+\.function|algorithm\.loss|workflow\.(stages|eval)\.[^.]+\.op"
    r"|(tasks\.[^.]+\.)?rollout\.(tools|environment|agent)|sandbox\.backend"
)
PATH_LIKE = re.compile(r"(/|~/|\.\.?/|hub:|builtin:).*|.*(/\*+|\.(jsonl?|csv|tsv|txt|parquet|arrow|gz|bz2|xz))")
LOADER = '''"""A function that a program handed to Rota, pickled by Python {version}."""

import base64
import pickle

{name} = pickle.loads(base64.b64decode({content!r}))
'''


def as_setting(key: str, value: Any) -> Any:
    if CODE_KEY.fullmatch(key) and callable(value):
        return _reference(key, value)
    if as_of_the_run(key) == "rollout.tools" and isinstance(value, list | tuple):
        return _tool_references(key, list(value))
    if as_of_the_run(key) == "rollout.environment" and isinstance(value, Mapping) and value:
        return _pickle_file(key, "environments", dict(value), _module_of(next(iter(value.values()))))
    if DATA_KEY.fullmatch(key) and not _names_files(value):
        is_mix = isinstance(value, list | tuple) and any(map(_is_a_table, value))
        return [as_setting(key, source) for source in value] if is_mix else store_rows(key, value)
    if isinstance(value, Mapping):
        return {name: as_setting(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_setting(key, item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # of NumPy
        return value.tolist()
    if not isinstance(value, str | int | float | None):
        fix = " Save it with save_pretrained(FOLDER), and name the folder." if hasattr(value, "save_pretrained") else ""
        raise Refusal(f"{key} cannot be a {type(value).__name__}.{fix}")
    return value


def settings_that_match(config: Config, pattern: re.Pattern[str]) -> dict[str, Any]:
    held_out = {f"runtime.eval_sets.{name}": source for name, source in config.runtime.eval_sets.items()}
    return {key: value for key, value in (values_of(config) | held_out).items() if pattern.fullmatch(key)}


def with_converted_objects(config: Config, convert: Callable[[str, Any], Any]) -> Config:
    """Return `config` with `convert(key, value)` for each setting that names data or code."""
    values = settings_that_match(config, DATA_KEY) | settings_that_match(config, CODE_KEY)
    converted = {key: convert(key, value) for key, value in values.items()}
    return with_settings(config, {key: value for key, value in converted.items() if value is not values[key]})


def store_rows(key: str, rows: Any) -> str:
    with tempfile.NamedTemporaryFile(dir=_folder().name) as file:
        if _is_a_table(rows):
            _write_table(key, rows, file)
        elif isinstance(rows, list | tuple):
            file.writelines(_json_lines(key, rows))
        else:
            splits = " Choose a split, such as data['train']." if isinstance(rows, Mapping) and "train" in rows else ""
            raise Refusal(f"{key} cannot be a {type(rows).__name__}. Give a path, a list of rows or a Dataset.{splits}")
        file.flush()
        return str(keep(Path(file.name), key.removeprefix("runtime.") + (".arrow" if _is_a_table(rows) else ".jsonl")))


def keep(source: Path, name: str) -> Path:
    """Copy `source` into a folder of this process that ends with its digest, by which a run's copy is found."""
    with source.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    target = Path(_folder().name, f"{Path(name).stem}-{digest[:16]}", name)
    target.parent.mkdir(exist_ok=True)
    return target if target.exists() else Path(shutil.copyfile(source, target))


def is_like_a_path(text: str) -> bool:
    return os.path.exists(text) or bool(PATH_LIKE.fullmatch(text))


def came_from_python(path: Path) -> bool:
    return path.parent.parent.name.startswith(PREFIX)


@cache
def _folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix=PREFIX, ignore_cleanup_errors=True)


def _names_files(value: Any) -> bool:
    """Return whether `value` is paths. A text that has a space and is like no path is a prompt."""
    if not isinstance(value, list | tuple):
        return isinstance(value, str | os.PathLike | int | None)
    if not all(isinstance(item, str | os.PathLike | int) for item in value):
        return False
    return all(" " not in str(item) or is_like_a_path(str(item)) for item in value)


def _is_a_table(value: Any) -> bool:
    return any(kind.__name__ in ("Dataset", "DataFrame") for kind in type(value).__mro__)


def _write_table(key: str, table: Any, file: Any) -> None:
    import pyarrow

    try:
        if not hasattr(table, "with_format"):
            batches = iter([pyarrow.Table.from_pandas(table, preserve_index=False)])
        elif table.format["type"] == "custom":  # `with_transform` makes its rows as they are read
            batches = iter([pyarrow.Table.from_pylist(list(table))])
        else:
            batches = table.with_format("arrow").iter(1024)
        if not len(table):
            raise Refusal(f"{key} has no rows.")
        first = next(batches)
        with pyarrow.ipc.new_stream(file.name, first.schema) as writer:
            for batch in (first, *batches):
                writer.write(batch)
    except (pyarrow.ArrowException, AttributeError, TypeError) as error:
        raise Refusal(f"{key}: this {type(table).__name__} cannot be stored: {error}. Give a list of rows.") from None


def _json_lines(key: str, rows: Any) -> Iterator[bytes]:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if hasattr(value, "tolist") or hasattr(value, "isoformat"):
            return value.tolist() if hasattr(value, "tolist") else value.isoformat()
        if isinstance(value, bytes):  # as in verl's {"bytes": ...}
            return f"data:;base64,{base64.b64encode(value).decode()}"
        if _is_a_pil_image(value):
            return plain(_file_of_image(value))
        raise TypeError(f"a {type(value).__name__} is not JSON")

    if not rows:
        raise Refusal(f"{key} has no rows.")
    for index, row in enumerate(rows):
        if isinstance(row, str | list):
            row = {"text" if isinstance(row, str) else "messages": row}
        try:
            yield json.dumps(row, default=plain).encode() + b"\n"
        except (TypeError, ValueError, RecursionError, OSError) as error:
            raise Refusal(f"{key}[{index}] cannot be stored: {error}.") from None


def _is_a_pil_image(value: Any) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def _file_of_image(image: Any) -> bytes:
    """Return a PIL image as a file with no loss. It keeps its EXIF rotation, which the data's reader applies."""
    file, is_png = io.BytesIO(), image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    (image if is_png else image.convert("RGB")).save(file, "PNG", exif=image.getexif(), compress_level=1)
    return file.getvalue()


def _reference(key: str, function: Any) -> str:
    """Return the name of a function that can be imported. Any other is pickled, with what it refers to."""
    name = getattr(function, "__name__", "")
    own_name = name if name.isidentifier() else "function"
    return _importable_name(function) or _pickle_file(key, own_name, function, _module_of(function))


def _tool_references(key: str, tools: list[Any]) -> list[Any]:
    """Pickle the tools that cannot be imported together, so that tools which share an object still do."""
    unnamed = [tool for tool in tools if callable(tool) and not _importable_name(tool)]
    named = [as_setting(key, tool) for tool in tools if tool not in unnamed]
    return [*named, _pickle_file(key, "tools", unnamed, _module_of(unnamed[0]))] if unnamed else named


def _module_of(function: Any) -> ModuleType | None:
    return sys.modules.get(getattr(function, "__module__", ""))


def _importable_name(function: Any) -> str | None:
    module, name = _module_of(function), getattr(function, "__name__", "")
    file = _file_of(module)
    if module and file and module.__name__ != "__main__" and getattr(module, name, None) is function:
        if not _is_the_users(module):
            return f"{module.__name__}:{name}"
        if not module.__package__ and file.suffix == ".py":
            return f"{file}:{name}"
    return None


def _pickle_file(key: str, name: str, value: Any, home: ModuleType | None) -> str:
    version, content = sys.version.split()[0], base64.b64encode(_pickled(key, value, home)).decode()
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=_folder().name) as loader:
        loader.write(LOADER.format(version=version, name=name, content=content))
        loader.flush()
        owner = key.split(".")[-1 if key == "algorithm.loss" else -2]
        return f"{keep(Path(loader.name), f'{owner}_from_python.py')}:{name}"


def _pickled(key: str, function: Any, home: ModuleType | None) -> bytes:
    """Pickle the user's own modules by value, since a worker or a later resume may not find them."""
    roots = (Path.cwd(), Path(sys.path[0]).resolve())
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            file = _file_of(module)
            is_near = file and (module is home or any(map(file.is_relative_to, roots)))
            if is_near and _is_the_users(module) and module.__name__ == name and name not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(function))
        except Exception as error:
            raise Refusal(
                f"{key} cannot be sent to the workers, since it refers to what cannot be pickled: {error}.\n"
                "Make that object inside the function, or put the function in a file and name it as file.py:name."
            ) from None


def _file_of(module: Any) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(file).absolute() if isinstance(file, str) else None


def _is_the_users(module: ModuleType) -> bool:
    file = str(_file_of(module))
    is_installed = file.startswith(INSTALLED) or "site-packages" in file or "dist-packages" in file
    return not is_installed and module.__name__.split(".")[0] not in OWN_PACKAGES and os.path.isfile(file)
