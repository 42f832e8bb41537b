"""A back end is a subclass of `Sandbox`. All that Rota does in a sandbox can be done with its `run`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple, Self

import xxhash

from conf.schema.sandbox import SandboxConfig
from stages.processes.failures import Cause, Diagnosis, ServiceError

Limit = Literal["", "time", "memory", "processes", "disk", "output"]
MB = 2**20


class Result(NamedTuple):
    status: int
    stdout: bytes = b""
    stderr: bytes = b""
    limit: Limit = ""  # the limit at which the program was stopped

    @property
    def succeeded(self) -> bool:
        return self.status == 0 and not self.limit

    @property
    def ending(self) -> str:
        """Return how the program has ended, in words."""
        return f"stopped at the limit of {self.limit}" if self.limit else f"exit status {self.status}"

    @property
    def last_words(self) -> str:
        return (self.stderr.strip() or self.stdout.strip())[-1000:].decode(errors="replace")


class SandboxAway(ServiceError):
    """The sandbox itself has failed, so there is no score. With the cause `unclear`, a program may have broken it."""

    def __init__(self, message: str, cause: Cause = "away", retry_after_s: float = 0.0) -> None:
        super().__init__(f"The sandbox has failed: {message}", Diagnosis(cause, retry_after_s, has_lost_state=True))


@contextmanager
def machine_faults_as_outages() -> Iterator[None]:
    """Raise `SandboxAway` if this process is out of descriptors, threads or the like, which no program has caused."""
    try:
        yield
    except OSError as error:
        raise SandboxAway(str(error)) from error


class ProgramEnded(Exception):
    """The program of a `Dialogue` has given no answer. The message says why."""


class Sandbox(ABC):
    """A `Sandbox` starts empty, and holds its programs to the limits in `settings`. It raises only `SandboxAway`."""

    keeps_state = True  # whether files and background processes last from one `run` to the next
    ignores: tuple[str, ...] = ()  # the settings that are refused, since this kind has no use for them

    def __init__(self, settings: SandboxConfig) -> None:
        self.settings = settings

    @abstractmethod
    def run(self, command: list[str], stdin: bytes, timeout_s: float) -> Result:
        """Run a program in a folder that it can write to, until it ends or meets a limit."""

    def close(self) -> None:  # noqa: B027
        """End all of the sandbox's processes, and delete its files."""

    @property
    def python(self) -> str:
        return self.settings.python or "python3"

    def talk(self, command: list[str]) -> "Dialogue":
        return Dialogue(self, command)

    @classmethod  # noqa: B027
    def check(cls, settings: SandboxConfig) -> None:
        """Raise `Refusal` if this kind of sandbox is not installed, or cannot work with the `settings`."""

    @classmethod
    def build_image(cls, settings: SandboxConfig, folder: Path, timeout_s: float) -> str | None:
        """Return the image of the Dockerfile in `folder`, or None if this kind of sandbox builds none."""
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def program_environment(settings: SandboxConfig) -> dict[str, str]:
    """Return the variables that every back end gives a program. A thread for each core would pass the limits."""
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    return {"LANG": "C.UTF-8", "PYTHONHASHSEED": "0", **one_thread, **settings.env}


def folder_digest(folder: Path) -> str:
    """Return a hash of a folder's files and their names."""
    digest = xxhash.xxh3_64()
    for file in sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts):
        digest.update(os.fsencode(file.relative_to(folder)) + b"\0" + file.read_bytes())
    return digest.hexdigest()


class Dialogue:
    """A `Dialogue` talks to a program that answers each line with a line.

    This one needs only `run`: it starts the program anew for each question, with all the questions so far.
    """

    replays = True
    last_s = 0.0  # the program's time for its last answer, where that is known. A whole replay has one time limit

    def __init__(self, sandbox: Sandbox, command: list[str]) -> None:
        self._sandbox, self._command = sandbox, command
        self._asked: list[bytes] = []

    def ask(self, line: bytes, timeout_s: float) -> bytes:
        """Return the answer, or raise `ProgramEnded`. Neither line has its newline."""
        self._asked.append(line + b"\n")
        result = self._sandbox.run(self._command, b"".join(self._asked), timeout_s)
        answers = result.stdout.split(b"\n")[:-1]
        if len(answers) < len(self._asked):
            raise ProgramEnded(result.ending)
        return answers[len(self._asked) - 1]
