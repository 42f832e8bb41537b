"""This module finds and reads the folders of Harbor's tasks."""

import math
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from stages.sandbox.base import folder_digest

SETTINGS_FILE = "task.toml"
COLUMN = "harbor_task"  # of a row
LARGEST_TEXT = 2**22  # bytes
DEFAULT_TIMEOUT_S = 600.0
SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([KMG])i?B?", re.I)
COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml")
UNSUPPORTED = {
    "steps": "has several steps",
    "environment.gpus": "needs a GPU",
    "environment.mcp_servers": "needs MCP servers",
    "environment.healthcheck": "needs a running service",
    "verifier.environment": "has another environment for its tests",
}


@dataclass(frozen=True)
class HarborTask:
    folder: Path
    instruction: str
    settings: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "HarborTask":
        """Return the task, or refuse one that lacks a file or needs what Rota does not do."""
        try:
            settings = tomllib.loads(read_text(folder / SETTINGS_FILE))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise Refusal(f"{folder / SETTINGS_FILE} is no TOML: {error}.") from None
        task = cls(folder, read_text(folder / "instruction.md").strip(), settings)
        faults = [fault for key, fault in UNSUPPORTED.items() if task.setting(key)]
        if any((folder / "environment" / name).exists() for name in COMPOSE_FILES):
            faults.append("has several containers")
        if faults:
            raise Refusal(f"The Harbor task '{folder}' {faults[0]}, which Rota does not offer. Leave it out.")
        if not (task.instruction and (folder / "tests" / "test.sh").is_file()):
            raise Refusal(f"The Harbor task '{folder}' needs a tests/test.sh, and a text in its instruction.md.")
        for part in ("agent", "verifier", "environment"):
            task.timeout_s(part)
        return task

    def setting(self, key: str) -> Any:
        section, _, name = key.rpartition(".")
        table = self.settings.get(section) if section else self.settings
        return table.get(name) if isinstance(table, dict) else None

    def timeout_s(self, part: str) -> float:
        key = "environment.build_timeout_sec" if part == "environment" else f"{part}.timeout_sec"
        return self._number(key) or (math.inf if part == "agent" else DEFAULT_TIMEOUT_S)

    def megabytes(self, name: str) -> float:
        """Return the task's limit of `memory` or `storage`. Older tasks write it as `2G`."""
        size = SIZE.fullmatch(str(self.setting(f"environment.{name}")))
        older = float(size[1]) * 1024 ** ("KMG".index(size[2].upper()) - 1) if size else math.inf
        return self._number(f"environment.{name}_mb") or older

    def _number(self, key: str) -> float | None:
        value = self.setting(key)
        if value is not None and not (isinstance(value, int | float) and value > 0):
            raise Refusal(f"{self.folder / SETTINGS_FILE}: {key} is {value!r:.50}, and must be a number above 0.")
        return value


def task_folders(folder: Path) -> Iterator[Path]:
    """Yield the tasks in `folder`, which may be one itself. Harbor's own downloads lie two levels deep."""
    if (folder / SETTINGS_FILE).is_file():
        yield folder
        return
    for child in sorted(child for child in folder.iterdir() if child.is_dir() and not child.name.startswith(".")):
        if (child / SETTINGS_FILE).is_file() or (child / "instruction.md").is_file():
            yield child
        else:
            yield from sorted(file.parent for file in child.glob(f"*/{SETTINGS_FILE}"))


def holds_tasks(folder: Path) -> bool:
    return any(any(folder.glob(f"{depth}{SETTINGS_FILE}")) for depth in ("", "*/", "*/*/"))


def task_rows(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield a row for each task, with columns that `data.where` can choose by. A resume notices another `digest`."""
    for task in map(HarborTask.read, task_folders(folder)):
        labels = {name: str(task.setting(f"metadata.{name}") or "") for name in ("difficulty", "category")}
        own = {"name": task.folder.name, COLUMN: str(task.folder.absolute()), "digest": folder_digest(task.folder)}
        yield {"prompt": task.instruction, **labels, **own}


def read_text(file: Path) -> str:
    try:
        if file.stat().st_size > LARGEST_TEXT:
            raise Refusal(f"{file} has over {LARGEST_TEXT:,} bytes, which is the limit.")
        return file.read_text("utf-8-sig")
    except OSError as error:
        raise Refusal(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise Refusal(f"{file} is not in UTF-8. Save it as that.") from None
