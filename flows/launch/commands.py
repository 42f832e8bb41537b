"""This module lists Rota's commands without importing them, and hands the process over to one."""

import ast
import os
import sys
from pathlib import Path

from conf.errors import Refusal, suggest

FLOWS = Path(__file__).parents[1]
USAGE = "usage: rota COMMAND [ARGUMENTS]"


def dispatch() -> None:
    name, *arguments = sys.argv[1:] or [""]
    if not name:
        raise Refusal(help_text())
    if name in ("-h", "--help"):
        print(help_text())
        return
    if name not in commands():
        raise Refusal(f"There is no command '{name}'. {suggest(name, commands())} `rota --help` lists them.")
    # A new interpreter in this process has the import path, the signals and the exit status of `python -m`.
    os.execv(sys.executable, [sys.executable, "-m", f"flows.{name}", *arguments])


def commands() -> dict[str, Path]:
    """Return the file of each command by its name: the loose files of `flows`, and its packages that can be run."""
    files = {file.stem: file for file in FLOWS.glob("[a-z]*.py") if file.stem != "command"}
    return dict(sorted((files | {file.parent.name: file for file in FLOWS.glob("*/__main__.py")}).items()))


def help_text() -> str:
    files = commands()
    width = max(map(len, files))
    lines = [f"  {name:{width}}  {_first_sentence(file)}" for name, file in files.items()]
    ending = "`rota COMMAND --help` says more. `rota COMMAND` is the same as `python -m flows.COMMAND`."
    return "\n".join([USAGE, "", *lines, "", ending])


def _first_sentence(file: Path) -> str:
    docstring = ast.get_docstring(ast.parse(file.read_bytes())) or ""
    return " ".join(docstring.split()).partition(". ")[0].removesuffix(".")
