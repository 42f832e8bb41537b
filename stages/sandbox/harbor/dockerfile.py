"""This module turns a task's Dockerfile into a shell script, for a sandbox that builds no images."""

import json
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from conf.errors import Refusal
from stages.sandbox.harbor.tasks import read_text

CONTEXT = "/tmp/.rota-context"  # where the script finds the folder `environment`
WITHOUT_EFFECT_IN_HARBOR = ("LABEL", "MAINTAINER", "EXPOSE", "CMD", "VOLUME", "STOPSIGNAL")
HEREDOC = re.compile(r"<<-?\s*['\"]?(\w+)['\"]?")
COPY = f"""copy() {{
    to=$1; shift
    for from in "$@"; do
        if [ -d "$from" ]; then mkdir -p "$to" && cp -R "$from/." "$to"
        else mkdir -p "$(dirname "${{to}}x")" && cp "$from" "$to"; fi || return
    done
}}
context={CONTEXT}"""


@dataclass
class Dockerfile:
    image: str | None = None
    prologue: list[str] = field(default_factory=list)  # its `ENV` and `WORKDIR`, which hold for every later program
    steps: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, file: Path) -> "Dockerfile":
        made = cls()
        if file.with_name(".dockerignore").exists():
            raise _needs_an_engine(file, "its .dockerignore")
        for instruction, arguments in _instructions(read_text(file)):
            line = f"{instruction} {arguments}".partition("\n")[0][:100]
            try:
                step = made._translate(instruction, arguments)
            except ValueError:
                raise _needs_an_engine(file, f"`{line}`") from None
            if step:
                failure = shlex.quote(f"This line of the Dockerfile has failed: {line}")
                made.steps.append(f"{{\n{step}\n}} || {{ echo {failure} >&2; exit 1; }}")
        return made

    @property
    def script(self) -> str:
        return "\n".join([COPY, *self.steps, f"rm -rf {CONTEXT}"])

    def _translate(self, instruction: str, arguments: str) -> str:
        """Return the shell code of an instruction, or raise `ValueError` if it has none."""
        if instruction == "FROM" and not self.image:
            self.image = next(word for word in [*arguments.split(), ""] if not word.startswith("--"))
            return ""
        if instruction in WITHOUT_EFFECT_IN_HARBOR or (instruction, arguments) == ("USER", "root"):
            return ""
        if arguments.startswith("--") or not arguments:
            raise ValueError
        if instruction == "RUN":
            return shlex.join(_as_list(arguments) or ["sh", "-c", _without_a_bare_heredoc(arguments)])
        if instruction == "COPY" and "<<" not in arguments:
            *sources, target = _as_list(arguments) or shlex.split(arguments)
            patterns = [re.sub(r"([^\w*?\[\]./${}-])", r"\\\1", source) for source in sources]
            return " ".join(["copy", f'"{target}"', *(f'"$context"/{pattern}' for pattern in patterns)])
        if instruction == "WORKDIR":
            (folder,) = shlex.split(arguments)
            self.prologue.append(f'mkdir -p "{folder}" && cd "{folder}"')
            return self.prologue[-1]
        if instruction == "ARG":
            return f"export {arguments}"
        if instruction != "ENV":
            raise ValueError
        name, _, value = arguments.partition(" ")
        self.prologue.append(
            f"export {arguments}" if "=" in name else f'export {name}="{value.strip().strip(chr(34))}"'
        )
        return self.prologue[-1]


def _instructions(text: str) -> list[tuple[str, str]]:
    """Return each instruction with its arguments, which have their continued lines and their here-documents."""
    lines, found = iter(text.split("\n")), []
    code = (line for line in lines if line.strip() and not line.lstrip().startswith("#"))
    for line in code:
        while line.rstrip().endswith("\\"):
            line = line.rstrip()[:-1] + next(code, "")
        for word in HEREDOC.findall(line):
            for more in lines:
                line += f"\n{more}"
                if more.strip() == word:
                    break
        instruction, *arguments = line.split(maxsplit=1)
        found.append((instruction.upper(), "".join(arguments).strip()))
    return found


def _as_list(arguments: str) -> list[str] | None:
    try:
        words = json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    return list(map(str, words)) if isinstance(words, list) else None


def _without_a_bare_heredoc(command: str) -> str:
    """Return the script of `RUN <<EOF`, and any other command as it is."""
    first, *rest = command.split("\n")
    return "\n".join(rest[:-1]) if HEREDOC.fullmatch(first) else command


def _needs_an_engine(file: Path, what: str) -> Refusal:
    return Refusal(f"{file}: {what} needs a container engine. Set sandbox.backend=docker or podman.")
