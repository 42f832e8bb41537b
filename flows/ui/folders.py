"""A `RunsFolder` is where the UI's runs get their directories, and what a relative path in a form starts from."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from conf.errors import Refusal
from conf.loading.overrides import parse_override, quoted
from conf.schema.lm_eval import PREFIX, TASK_FILES, benchmark_task
from flows.store.directory import MARKER

VARIABLE = "ROTA_RUNS_FOLDER"  # `flows.serve` sets it for its runs, and a team may set it for a worker
DEFAULT = "~/rota-runs"
CLAIM = ".flow-run"  # holds the id of the flow run that a folder was named for
LONGEST_NAME = 120  # bytes
RUN_DIRECTORIES = ("runtime.output_dir", "runtime.fork_from", "plan.calibrate_from")
SOURCES = re.compile(
    r"(runtime|tasks\.[^.]+)\.(data_path|eval_data_path|eval_sets\.[^.]+)|models\.[^.]+\.(path|judge\.rubric)"
    r"|lm_eval\.include_path"
)
CODE = re.compile(r"(.+\.py)(:\w[\w.]*)")


class RunsFolder:
    def __init__(self, given: str = "") -> None:
        usual = os.path.expanduser(os.environ.get(VARIABLE) or DEFAULT)
        self.path = Path(os.path.abspath(os.path.join(usual, os.path.expanduser(given))))

    def run_directory(self, name: str, typed: str) -> str:
        """Return the absolute path of the run directory that was typed for the field or setting `name`."""
        if os.path.isabs(os.path.expanduser(_interpolated(typed))):
            path = os.path.expanduser(typed)
        else:
            path = os.path.join(self.path, typed)
        if self.path.is_relative_to(os.path.normpath(path)):
            raise Refusal(f"{name} is '{typed}', which holds all runs. Name one run's folder, in '{self.path}'.")
        return path if "${" in path else os.path.normpath(path)

    def file(self, typed: str) -> str:
        """Return the file of this name in the folder if there is one, and else the name as it was typed."""
        return str(self.path / typed) if os.path.isfile(self.path / typed) else typed

    def anchored(self, override: str) -> str:
        """Return `override` with its relative paths made absolute, where they mean something in this folder."""
        parsed, prefixed = parse_override(override), override.partition("=")[0]
        values = parsed.value if isinstance(parsed.value, list) else [parsed.value]
        if parsed.key in RUN_DIRECTORIES and isinstance(parsed.value, str | int | float) and parsed.value != "":
            typed = parsed.value if isinstance(parsed.value, str) else override.partition("=")[2]  # such as 007
            return f"{prefixed}={quoted(self.run_directory(parsed.key, typed))}"
        if not all(isinstance(value, str) for value in values):
            return override
        found = [self._source(parsed.key, value) for value in values]
        if found == values:
            return override
        items = ",".join(map(quoted, found))
        return f"{prefixed}=[{items}]" if isinstance(parsed.value, list) else f"{prefixed}={items}"

    def _source(self, key: str, typed: str) -> str:
        """Return a model's, data's or code's path in this folder if it is there. Else it is the server's or a hub's."""
        if task := benchmark_task(typed):
            return PREFIX + self._source(key, task) if task.endswith(TASK_FILES) else typed
        code = CODE.fullmatch(typed)
        file, function = code.groups() if code else (typed, "")
        if not (code or SOURCES.fullmatch(key)) or not file or os.path.isabs(file):
            return typed
        inside = self.path / file
        is_a_namesake = "/" not in file and any(os.path.exists(inside / mark) for mark in (MARKER, CLAIM))
        if is_a_namesake or not _is_in(self.path, file):  # a run may well be named after its hub model or data set
            return typed
        if _is_in(Path.cwd(), file) and inside.resolve() != Path(file).resolve():
            raise Refusal(f"{key}: '{file}' is both in '{self.path}' and in '{Path.cwd()}'. Give an absolute path.")
        return f"{inside}{function}"

    @contextmanager
    def directory_for(self, name: str, flow_run_id: str) -> Iterator[Path]:
        """Yield a folder called `name`, with a part of the id if that is taken. The same flow run gets it again."""
        path = self._earlier_directory(flow_run_id) or self._claim(safe_name(name), flow_run_id)
        try:
            yield path
        finally:
            with suppress(OSError):
                if os.listdir(path) == [CLAIM]:  # the run was refused, and its name is free for the next try
                    (path / CLAIM).unlink()
                    path.rmdir()

    def _earlier_directory(self, flow_run_id: str) -> Path | None:
        for claim in self.path.glob(f"*/{CLAIM}"):
            with suppress(OSError):
                if claim.read_bytes() == flow_run_id.encode():
                    return claim.parent
        return next(self.path.glob(f"*-{flow_run_id}"), None)  # as earlier releases named it

    def _claim(self, name: str, flow_run_id: str) -> Path:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            path = self.path / name
            try:
                path.mkdir()
            except FileExistsError:
                path = self.path / f"{name}-{flow_run_id[-8:]}"
                path.mkdir()
            (path / CLAIM).write_text(flow_run_id)
        except OSError as error:
            raise Refusal(f"No run directory can be made in runs_folder, '{self.path}': {error}") from None
        return path


def safe_name(name: str) -> str:
    """Return `name` as one folder's name, which is not hidden and needs no quotes in a shell."""
    words = re.sub(r"[^\w.]+", "-", unicodedata.normalize("NFC", name)).strip("-.")
    return words.encode()[:LONGEST_NAME].decode(errors="ignore") or "run"


def _is_in(folder: Path, pattern: str) -> bool:
    return os.path.exists(folder / pattern) or any(glob.iglob(pattern, root_dir=folder, recursive=True))


def _interpolated(text: str) -> str:
    """Return `text` with its `${oc.env:NAME}` filled in, since a variable may hold an absolute path."""
    try:
        return str(OmegaConf.create({"text": text}).text)
    except OmegaConfBaseException:
        return text
