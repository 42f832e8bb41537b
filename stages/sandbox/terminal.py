"""A `Terminal` is one rollout's sandbox. Its methods `python` and `shell` are the tools of those names."""

import math
import time
from functools import cached_property

from conf.schema.sandbox import SandboxConfig
from stages.sandbox.backends import open_sandbox
from stages.sandbox.base import Result, Sandbox
from stages.sandbox.inside import source_of

KEPT_OF_A_FLOOD = 2000  # characters
WITHOUT_THE_FOLDER = "import sys; del sys.path[0]; exec(sys.argv.pop())"  # which may hold a `token.py`


class Terminal:
    def __init__(self, settings: SandboxConfig, seconds: float = math.inf) -> None:
        self.settings, self.seconds = settings, seconds  # which bound all calls together
        self.prologue = ""  # shell code that sets each program's folder and variables
        self._used_s = 0.0

    @cached_property
    def sandbox(self) -> Sandbox:
        return open_sandbox(self.settings)

    def python(self, code: str) -> str:
        """Runs Python code and returns what it prints. Variables and files are kept between calls.

        Args:
            code: The Python code.
        """
        return self._call([self.sandbox.python, "-u", "-c", WITHOUT_THE_FOLDER, source_of("interpreter.py")], code)

    def shell(self, command: str) -> str:
        """Runs a bash command and returns what it prints. The folder, variables and files are kept between calls.

        Args:
            command: The bash command.
        """
        return self._call(["bash", "-c", source_of("shell.sh")], command)

    def run(self, command: list[str], stdin: bytes, timeout_s: float) -> Result:
        if self.prologue:
            command = ["sh", "-c", f'{self.prologue}\nexec "$@"', "sh", *command]
        return self.sandbox.run(command, stdin, timeout_s)

    def close(self) -> None:
        if sandbox := vars(self).pop("sandbox", None):
            sandbox.close()

    def _call(self, command: list[str], text: str) -> str:
        if not isinstance(text, str):
            raise TypeError(f"The argument must be a string, and is {text!r:.100}.")
        left_s, began = self.seconds - self._used_s, time.monotonic()
        if left_s <= 0:
            return "[the task's time is used up]"
        result = self.run(command, text.encode(errors="replace"), min(self.settings.timeout_s, left_s))
        self._used_s += time.monotonic() - began
        printed = (result.stdout + result.stderr).decode(errors="replace").rstrip("\n")
        if result.succeeded:
            return printed
        if result.limit:  # a long result is cut at its end, where this note would be
            printed = printed[:KEPT_OF_A_FLOOD]
        return f"{printed}\n[{result.ending}]".lstrip("\n")
