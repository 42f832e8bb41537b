"""A run's copies of the data and the functions that a program handed over, which outlive that program."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.from_python import DATA_KEY, came_from_python, convert_objects, keep
from conf.schema import Config
from flows.store.directory import RunDirectory
from stages.worker.digests import digest

DATA_FOLDER = "from-python"  # in `code/`. A function is copied as any file of code is


def data_from_python(config: Config) -> list[Path]:
    files: list[Path] = []

    def collect(key: str, value: Any) -> Any:
        if DATA_KEY.fullmatch(key):
            files.extend(Path(str(source)) for source in (value if isinstance(value, list) else [value]))
        return value

    convert_objects(deepcopy(config), collect)
    return [file for file in files if came_from_python(file) and file.is_file()]


def restore_from_python(config: Config, directory: RunDirectory) -> None:
    def restored(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [restored(key, source) for source in value]
        place = str(value) if DATA_KEY.fullmatch(key) else str(value).rpartition(":")[0]
        if not came_from_python(file := Path(place)):
            return value
        code, checksum = directory.path / "code", file.parent.name.rpartition("-")[2]
        copies = [code / DATA_FOLDER / file.parent.name / file.name, *code.glob(f"files-*/{file.name}"), file]
        whole = next((copy for copy in copies if (digest(copy) or "").startswith(checksum)), None)
        if not whole:
            raise Refusal(
                f"{key} was handed over by a program, and its copy in '{code}' is missing or damaged.\n"
                f"Run that program again with this runtime.output_dir, or set {key} anew."
            )
        return str(keep(whole, file.name)) + value.removeprefix(place)

    convert_objects(config, restored)
