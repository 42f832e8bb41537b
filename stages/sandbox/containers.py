"""`Docker` and `Podman` run each sandbox as a container, through the engine's own command."""

import os
import secrets
import select
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

from conf.errors import Refusal
from conf.schema.sandbox import SandboxConfig
from stages.sandbox.base import MB, Limit, SandboxAway, folder_digest, program_environment
from stages.sandbox.piped import ANSWER_S, START_S, PipedSandbox, Process

WATCH_S = 2.0
# Process 1 reaps orphans, and ends with its input, which only Rota holds. The engine then removes the container.
KEEPER = "trap '' INT; [ $PWD = / ] && mkdir -p /workspace; echo $PWD; while read -r _; do :; done"
ANNOUNCE = 'echo $$; exec "$@"'  # so that a failure of the engine is never taken for the program's


class Docker(PipedSandbox):
    ignores = ("url", "args")
    engine, install = "docker", "sudo apt-get install docker.io"
    own_options: tuple[str, ...] = ()

    def __init__(self, settings: SandboxConfig) -> None:
        super().__init__(settings)
        if not settings.image:
            raise Refusal(f"sandbox.backend={self.engine} needs sandbox.image, such as python:3.12-slim.")
        self.name, self._is_closed = f"rota-{secrets.token_hex(8)}", Event()
        self.times_full = 0
        # The variables go in a file, since a command line is public.
        with open(os.memfd_create("variables"), "w") as variables:
            variables.writelines(f"{name}={value}\n" for name, value in program_environment(settings).items())
            variables.flush()
            options = [*self._limits(), "--env-file", f"/proc/{os.getpid()}/fd/{variables.fileno()}"]
            command = ["run", "--interactive", "--rm", "--name", self.name, *options, "--entrypoint", "bash"]
            self._keeper, folder = self._client([*command, settings.image, "-c", KEEPER])
        self._folder = "/workspace" if folder == "/" else folder
        Thread(target=self._watch_the_disk, name="sandbox-disk", daemon=True).start()

    @classmethod
    def check(cls, settings: SandboxConfig) -> None:
        if not shutil.which(cls.engine):
            raise Refusal(f"sandbox.backend is {cls.engine}, which is not installed. Install it with `{cls.install}`.")
        if broken := [name for name, value in settings.env.items() if "\n" in value]:
            raise Refusal(f"sandbox.env.{broken[0]} has several lines, which {cls.engine} cannot pass on.")

    @classmethod
    def build_image(cls, settings: SandboxConfig, folder: Path, timeout_s: float) -> str:
        image = f"localhost/rota-task:{folder_digest(folder)}"
        if cls._ask("image", "inspect", image).returncode == 0:
            return image
        built = cls._ask("build", "--tag", image, str(folder), timeout_s=timeout_s)
        if built.returncode == 0:
            return image
        if cls._ask("info").returncode:
            raise SandboxAway(built.stderr[-1000:])
        raise Refusal(f"{folder / 'Dockerfile'} was not built: {built.stderr[-1000:]}")

    def start(self, command: list[str]) -> Process:
        inside = ["bash", "-c", ANNOUNCE, "bash", *command]
        try:
            client, pid = self._client(["exec", "--interactive", "--workdir", self._folder, self.name, *inside])
        except SandboxAway as away:
            away.diagnosis = away.diagnosis._replace(cause="unclear")  # a program may have left no room for another
            raise
        return _Executed(self, client, int(pid))

    def kill(self, *targets: int) -> None:
        with suppress(SandboxAway):
            self._ask("exec", self.name, "bash", "-c", f"kill -KILL {' '.join(map(str, targets))}")

    def require_running(self) -> None:
        if self._keeper.poll() is not None or self._inspect("{{.State.Running}}") != "true":
            raise SandboxAway("its container ended while a program ran", "unclear")

    def close(self) -> None:
        if self.is_closed:
            return
        self._is_closed.set()
        try:
            self._keeper.communicate(timeout=ANSWER_S)
        except subprocess.TimeoutExpired:
            self._keeper.kill()
            self._keeper.wait()
            with suppress(SandboxAway):
                self._ask("rm", "--force", self.name)
        super().close()

    @property
    def is_closed(self) -> bool:
        return self._is_closed.is_set()

    def _limits(self) -> list[str]:
        settings = self.settings
        options = ["--memory", f"{settings.memory_mb}m", "--memory-swap", f"{settings.memory_mb}m"]
        options += ["--pids-limit", str(settings.processes), "--ulimit", f"fsize={settings.disk_mb * MB}"]
        options += ["--ulimit", "core=0", "--ulimit", "nofile=4096"]
        options += ["--security-opt", "no-new-privileges", "--log-driver", "none"]
        options += ["--network", "host" if settings.network else "none", *self.own_options]
        return options + [word for path in settings.read_only for word in ("--volume", f"{path}:{path}:ro")]

    def _watch_the_disk(self) -> None:
        """Stop the programs when their files grow past the limit. An engine can keep a quota on few file systems."""
        most = self.settings.disk_mb * MB
        while not self._is_closed.wait(WATCH_S):
            with suppress(SandboxAway, ValueError):
                size = int(self._inspect("{{.SizeRw}}", "--size"))
                if size > most:
                    self.times_full += 1
                    self.kill(-1)
                most = max(size, self.settings.disk_mb * MB)

    def _inspect(self, template: str, *options: str) -> str:
        return self._ask("container", "inspect", *options, "--format", template, self.name).stdout.strip()

    def _client(self, arguments: list[str]) -> tuple["subprocess.Popen[bytes]", str]:
        """Start the engine's command, and return it with the first line from the container."""
        pipe = subprocess.PIPE
        # Podman leaves a file `oom` in its working folder when a program runs out of memory.
        options: dict[str, Any] = {"cwd": "/proc", "start_new_session": True}
        try:
            client = subprocess.Popen([self.engine, *arguments], 0, stdin=pipe, stdout=pipe, stderr=pipe, **options)
        except OSError as error:
            raise SandboxAway(str(error)) from None
        assert client.stdout
        poller = select.poll()
        poller.register(client.stdout, select.POLLIN)
        has_answered = poller.poll(1000 * (START_S if arguments[0] == "run" else ANSWER_S))
        line = client.stdout.readline(4096).decode(errors="replace").strip() if has_answered else "nothing in time."
        if not (line.isdigit() or line.startswith("/")):
            client.kill()
            printed = client.communicate()[1].decode(errors="replace")
            raise SandboxAway(f"`{self.engine} {arguments[0]}` says: {line} {printed[-1000:].strip()}")
        return client, line

    @classmethod
    def _ask(cls, *arguments: str, timeout_s: float = ANSWER_S) -> "subprocess.CompletedProcess[str]":
        command = [cls.engine, *arguments]
        try:
            return subprocess.run(command, input="", capture_output=True, errors="replace", timeout=timeout_s)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SandboxAway(str(error)) from None


class Podman(Docker):
    engine, install = "podman", "sudo apt-get install podman"
    own_options = ("--http-proxy=false",)  # or it passes on the user's proxy, with its password


class _Executed(Process):
    def __init__(self, container: Docker, client: "subprocess.Popen[bytes]", pid: int) -> None:
        self._container, self._client, self._pid = container, client, pid
        self._times_full = container.times_full
        streams = [stream for stream in (client.stdin, client.stdout, client.stderr) if stream]
        self.stdin, self.stdout, self.stderr = (os.dup(stream.fileno()) for stream in streams)
        for stream in streams:
            stream.close()
        self.ended, at_its_end = os.pipe()
        Thread(target=self._close_at_the_end, args=(at_its_end,), name="sandbox-exec", daemon=True).start()

    def _close_at_the_end(self, descriptor: int) -> None:
        self._client.wait()
        os.close(descriptor)

    def kill(self) -> None:
        if not self._container.is_closed:
            self._container.kill(-self._pid, self._pid)  # the engine's command passes no signal on
        self._client.kill()

    def wait(self) -> tuple[int, Limit]:
        status = self._client.wait()
        os.close(self.ended)
        if status and not self._container.is_closed:
            self._container.require_running()
        return status, "disk" if self._container.times_full > self._times_full else ""
