"""`prefect_api` finds a server: the configured one, else that of `flows.serve`, else one that it starts for the run."""

import base64
import logging
import os
import site
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx
from filelock import FileLock, Timeout

from flows.process import guards
from flows.process.environment import keep_off_the_proxy
from flows.process.errors import RunFailed
from flows.process.import_path import ROOT
from stages.processes.managed import ManagedProcess

if TYPE_CHECKING:
    from prefect.settings import Settings

START_TIMEOUT_S = 300  # the first start makes the database, which takes a minute on a slow machine
ANSWER_S = 10
ANNOUNCEMENT = "rota-serve-url"  # the file in Prefect's home with the address of `flows.serve`
VIEWER = "/runs-viewer"  # where the server of `flows.serve` has the viewer
VIEWED_FOLDER = "ROTA_VIEWED_FOLDER"  # the variable that tells that server and its runs what the viewer shows
log = logging.getLogger("rota")


class OwnServer:
    """An `OwnServer` is a Prefect server that Rota starts. `names` are the host as given, then its further names."""

    def __init__(self, listener: socket.socket, with_ui: bool, env: dict[str, str], names: Sequence[str] = ()) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}/api"
        keep_off_the_proxy(host)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        mode = "ui" if with_ui else "headless"
        command = [sys.executable, "-P", "-m", "flows.ui.server", str(listener.fileno()), mode, *(names or [host])]
        env = {**os.environ, "PREFECT_API_DATABASE_MIGRATE_ON_START": "false", **env}
        if str(ROOT) not in site.getsitepackages():  # a checkout, which need not be installed
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
        with listener:
            self.process = ManagedProcess(command, env, [listener.fileno()], stdout=self._output, stderr=self._output)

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
    password: str | None = field(default=None, repr=False)  # None leaves it to Prefect's own settings

    def settings(self) -> dict[Any, Any]:
        """Return the settings that point Prefect's clients at this server."""
        from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_KEY, PREFECT_API_URL

        if self.password is None:
            return {PREFECT_API_URL: self.url}
        # A key is for Prefect Cloud, so a server of Rota's does not get it.
        return {PREFECT_API_URL: self.url, PREFECT_API_AUTH_STRING: self.password, PREFECT_API_KEY: ""}


@contextmanager
def spare_server() -> Iterator[Api | None]:
    """Start a server for `prefect_api`, unless another is likely. Only Prefect's slow import could tell for sure."""
    if os.environ.get("PREFECT_API_URL") or _announced_in(guards.password_file().with_name(ANNOUNCEMENT)):
        yield None
        return
    with _own_api() as api:
        yield api


@contextmanager
def prefect_api(spare: Api | None = None) -> Iterator[Api]:
    """Yield the server. An own one is still starting, and uses Prefect's usual database, so a later UI has the run."""
    api = configured_api() or _served_api()
    if api and answers(api.url):
        if spare and spare.own:
            spare.own.close()
        yield api
        return
    if api:
        log.warning("Prefect's server at %s does not answer, so this run is recorded on this machine.", api.url)
    if spare and spare.own and spare.own.process.exit_status() is None:
        yield spare
        return
    with _own_api() as own:
        yield own


@contextmanager
def _own_api() -> Iterator[Api]:
    password = guards.new_password()  # loopback is open to every user of the machine
    env = {"PREFECT_SERVER_API_AUTH_STRING": password, "PREFECT_API_BLOCKS_REGISTER_ON_START": "false"}
    server = OwnServer(socket.create_server(("127.0.0.1", 0)), with_ui=False, env=env)
    try:
        yield Api(server.url, server, password)
    finally:
        server.close()


def configured_api() -> Api | None:
    """Return the server in `PREFECT_API_URL`. It gets the stored password only if it is that of `flows.serve`."""
    api = _prefect_settings().api
    if not api.url:
        return None
    # The announced address is used in place of `localhost`, which may first mean ::1, where another user can listen.
    address = api.url.rstrip("/").replace("//localhost:", "//127.0.0.1:", 1)
    if not api.auth_string and address == served_url():
        return Api(address, password=configured_password() or guards.stored_password(password_file()))
    return Api(api.url)


def _served_api() -> Api | None:
    """Return the server of `flows.serve`, if it is up and this process knows its password."""
    url = served_url()
    if url:
        for password in (configured_password(), guards.stored_password(password_file())):
            if password and _takes(url, password):
                return Api(url, password=password)
    return None


def _takes(url: str, password: str) -> bool:
    headers = {"Authorization": f"Basic {base64.b64encode(password.encode()).decode()}"}
    try:
        return httpx.get(f"{url}/version", headers=headers, timeout=ANSWER_S).is_success
    except httpx.HTTPError:
        return False


def answers(url: str, timeout_s: float = ANSWER_S) -> bool:
    """Return whether a server is at `url`. Any reply but a server error counts, such as one that asks for a key."""
    has_tls = url.lower().startswith("https")  # loading the certificates costs more than the request
    try:
        return httpx.get(f"{url.rstrip('/')}/health", timeout=timeout_s, verify=has_tls).status_code < 500
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return "CERTIFICATE_VERIFY_FAILED" in str(error)  # Prefect's client has its own settings for certificates


@contextmanager
def announced(url: str, viewed: Path) -> Iterator[None]:
    """Let runs from the command line find this server and the folder that it shows, for as long as it lives."""
    note = _announcement()
    note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = FileLock(f"{note}.lock")
    with suppress(Timeout):  # another `flows.serve` keeps them
        lock.acquire(timeout=1)
        note.with_name("rota-serve-runs").write_bytes(os.fsencode(viewed))
        note.write_text(url)
    try:
        yield
    finally:
        lock.release()


def served_url() -> str | None:
    return _announced_in(_announcement())


def _announced_in(note: Path) -> str | None:
    try:
        if note.exists():
            with FileLock(f"{note}.lock", timeout=0):
                pass
    except Timeout:
        return note.read_text()
    return None


def viewed_folder() -> Path | None:
    """Return the folder that this flow run's server shows in its viewer, if that is a server of `flows.serve`."""
    if os.environ.get(VIEWED_FOLDER):
        return Path(os.environ[VIEWED_FOLDER])
    url = served_url()
    if url and url == _prefect_settings().api.url:
        with suppress(OSError):  # an earlier release's server has no viewer
            return Path(os.fsdecode(_announcement().with_name("rota-serve-runs").read_bytes()))
    return None


def _announcement() -> Path:
    return _prefect_settings().home / ANNOUNCEMENT


def configured_password() -> str | None:
    """Return the password that the user has given Prefect: the server's, or else the client's."""
    settings = _prefect_settings()
    for given in (settings.server.api.auth_string, settings.api.auth_string):
        if given and given.get_secret_value():
            return given.get_secret_value()
    return None


def password_file() -> Path:
    """Return the file that holds the password of `flows.serve`, unless Prefect's settings have one."""
    return guards.password_file(_prefect_settings().home)


def _prefect_settings() -> "Settings":
    from prefect.settings import get_current_settings

    return get_current_settings()
