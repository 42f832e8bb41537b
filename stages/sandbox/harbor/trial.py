"""A `HarborTrial` is one attempt at a Harbor task: the agent's sandbox, and then the verdict from a new one."""

import math
import re
import shlex
from contextlib import closing
from dataclasses import replace

from conf.errors import Refusal
from conf.schema.sandbox import SandboxConfig
from stages.sandbox.backends import backend_of
from stages.sandbox.base import SandboxAway
from stages.sandbox.harbor.dockerfile import CONTEXT, Dockerfile
from stages.sandbox.harbor.handover import COPY_S, NoVerdict, hand_over, upload
from stages.sandbox.harbor.tasks import HarborTask
from stages.sandbox.harbor.verifier import verify
from stages.sandbox.terminal import Terminal

VARIABLE = re.compile(r"\$\{(\w+)(?::-(.*))?\}")


class HarborTrial:
    def __init__(self, task: HarborTask, settings: SandboxConfig) -> None:
        self._task, self._dockerfile = task, Dockerfile()
        self._settings = self._with_image(_with_its_limits(task, settings))
        self.terminal = self._set_up()
        self.last_words = ""  # of the tests

    def solve(self) -> None:
        """Do what the task's own solution does."""
        upload(self.terminal, self._task.folder / "solution", "/solution")
        command = ["env", *self._variables("solution"), "bash", "/solution/solve.sh"]
        self.terminal.run(command, b"", min(self._task.timeout_s("agent"), COPY_S))

    def verdict(self) -> float:
        """End the agent's sandbox, and test its files in a new one. Raise `NoVerdict` if the tests give no reward."""
        try:
            verifier = self._set_up()
        except NoVerdict as failure:  # the same script has worked for the agent, who has no part in this one
            raise SandboxAway(str(failure), "unclear") from None
        with closing(verifier):
            hand_over(self.terminal, verifier)
            tests, timeout_s = self._task.folder / "tests", self._task.timeout_s("verifier")
            reward, self.last_words = verify(verifier, tests, self._variables("verifier"), timeout_s)
        return reward

    def close(self) -> None:
        self.terminal.close()

    def _with_image(self, settings: SandboxConfig) -> SandboxConfig:
        """Return the settings with the task's image. Where none can be built, the Dockerfile is run as a script."""
        backend, folder = backend_of(settings), self._task.folder / "environment"
        takes_images = "image" not in backend.ignores
        image = self._task.setting("environment.docker_image") if takes_images else None
        if not image and (folder / "Dockerfile").is_file():
            image = backend.build_image(settings, folder, self._task.timeout_s("environment"))
            if not image:
                self._dockerfile = Dockerfile.read(folder / "Dockerfile")
        return replace(settings, image=image or self._dockerfile.image or settings.image) if takes_images else settings

    def _set_up(self) -> Terminal:
        terminal = Terminal(self._settings, seconds=self._task.timeout_s("agent"))
        try:
            if self._dockerfile.steps:
                upload(terminal, self._task.folder / "environment", CONTEXT)
                script = self._dockerfile.script.encode()
                built = terminal.run(["sh", "-c", 'eval "$(cat)"'], script, self._task.timeout_s("environment"))
                if not built.succeeded:
                    raise NoVerdict(f"Its environment was not built ({built.ending}): {built.last_words}")
        except BaseException:
            terminal.close()
            raise
        prologue = self._dockerfile.prologue + [f"export {shlex.quote(one)}" for one in self._variables("environment")]
        if workdir := self._task.setting("environment.workdir"):
            prologue.append(f"mkdir -p {shlex.quote(str(workdir))} && cd {shlex.quote(str(workdir))}")
        terminal.prologue = "\n".join(prologue)
        return terminal

    def _variables(self, part: str) -> list[str]:
        """Return a part's `NAME=VALUE`s. Harbor fills `${NAME}` from the host, and Rota from `sandbox.env`."""
        given, words = self._task.setting(f"{part}.env"), []
        for name, value in given.items() if isinstance(given, dict) else ():
            if asked := VARIABLE.fullmatch(str(value)):
                value = self._settings.env.get(asked[1], asked[2])
                if value is None:
                    raise Refusal(f"The Harbor task '{self._task.folder}' needs sandbox.env.{asked[1]}.")
            words.append(f"{name}={value}")
        return words


def _with_its_limits(task: HarborTask, settings: SandboxConfig) -> SandboxConfig:
    """Return the limits of a task's sandbox. A task may lower those of the run, and never raise them."""
    return replace(
        settings,
        memory_mb=math.ceil(min(settings.memory_mb, task.megabytes("memory"))),
        disk_mb=math.ceil(min(settings.disk_mb, task.megabytes("storage"))),
        network=settings.network and task.setting("environment.allow_internet") is not False,
    )
