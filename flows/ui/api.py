"""Finds a Prefect server: the configured one, else the one of `flows.serve`, else one that is started for the run."""

import logging
import os
import secrets
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from filelock import FileLock, Timeout

from flows.process.environment import keep_off_the_proxy
from flows.process.errors import RunFailed
from stages.processes.managed import ManagedProcess

START_TIMEOUT_S = 300  # the first start makes the database, which takes a minute on a slow machine
ANSWER_S = 10
log = logging.getLogger("rota")


class OwnServer:
    def __init__(self, listener: socket.socket, with_ui: bool, env: dict[str, str]) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}/api"
        keep_off_the_proxy(host)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with listener:
            self.process = ManagedProcess(
                [
                    sys.executable,
                    "-P",
                    str(Path(__file__).with_name("server.py")),
                    str(listener.fileno()),
                    "ui" if with_ui else "headless",
                ],
                pass_fds=[listener.fileno()],
                env={**os.environ, "PREFECT_API_DATABASE_MIGRATE_ON_START": "false", **env},
                stdout=self._output,
                stderr=self._output,
            )

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not answers(self.url, timeout_s=1):
            if self.process.exit_status(wait_s=0.05) is not None or time.monotonic() > deadline:
                raise RunFailed(f"Prefect's server did not start. Its last words:\n{self.last_words()}")

    def last_words(self) -> str:
        self._output.seek(0)
        return self._output.read().decode(errors="replace")[-2000:]

    def close(self) -> None:
        self.process.kill()
        self._output.close()


@dataclass(frozen=True)
class Api:
    url: str
    own: OwnServer | None = None
    password: str | None = None


@contextmanager
def prefect_api() -> Iterator[Api]:
    """An own server is still starting. It uses Prefect's usual database, so the run shows in a later UI too."""
    from prefect.settings import get_current_settings

    configured = get_current_settings().api.url
    if (url := configured or served_url()) and answers(url):
        yield Api(url)
        return
    if configured:
        log.warning("Prefect's server at %s does not answer, so this run is recorded on this machine.", configured)
    password = f"rota:{secrets.token_hex(16)}"  # loopback is open to every user of the machine
    env = {"PREFECT_SERVER_API_AUTH_STRING": password, "PREFECT_API_BLOCKS_REGISTER_ON_START": "false"}
    server = OwnServer(socket.create_server(("127.0.0.1", 0)), with_ui=False, env=env)
    try:
        yield Api(server.url, server, password)
    finally:
        server.close()


def answers(url: str, timeout_s: float = ANSWER_S) -> bool:
    """Any answer short of a server error counts: one that wants a key is there all the same."""
    try:
        return httpx.get(f"{url.rstrip('/')}/health", timeout=timeout_s).status_code < 500
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return "CERTIFICATE_VERIFY_FAILED" in str(error)  # Prefect's client has its own settings for certificates


@contextmanager
def announced(url: str) -> Iterator[None]:
    """Lets runs from the command line find this server, for as long as it lives."""
    note = _announcement()
    note.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{note}.lock")
    with suppress(Timeout):  # another `flows.serve` keeps them
        lock.acquire(timeout=1)
        note.write_text(url)
    try:
        yield
    finally:
        lock.release()


def served_url() -> str | None:
    note = _announcement()
    try:
        if note.exists():
            with FileLock(f"{note}.lock", timeout=0):
                pass
    except Timeout:
        return note.read_text()
    return None


def _announcement() -> Path:
    from prefect.settings import get_current_settings

    return get_current_settings().home / "rota-serve-url"
