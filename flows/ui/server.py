"""This script runs Prefect's server as a process of its own, on a socket that its owner has bound.

Its command is `server.py FD ui|headless HOST [ALLOWED_HOST...]`. It runs as a script, so it imports nothing of Rota.
"""

import asyncio
import ipaddress
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

# A foreign page could otherwise show the logged-in UI in a frame, and have its user click on it.
RESPONSE_HEADERS = [("Content-Security-Policy", "frame-ancestors 'self'")]


class OwnPagesOnly:
    """This middleware rejects a request or a websocket that names a foreign `Host` or comes from a foreign page.

    `host` is what the server listens on. `allowed` are its further names, as `NAME` or `NAME:PORT`, such as a proxy's.
    """

    def __init__(self, app: ASGIApp, host: str, allowed: Sequence[str] = ()) -> None:
        self._app = app
        self._allowed = {name.lower() for name in allowed}
        self._names = {"localhost", host.lower(), *map(_without_port, self._allowed)}
        self._is_on_a_network = not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
        if self._is_on_a_network:
            self._names |= {socket.gethostname().lower(), socket.getfqdn().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = None if scope["type"] == "lifespan" else self._objection(Headers(scope=scope))
        if objection is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await PlainTextResponse(objection, status_code=403)(scope, receive, send)

    def _objection(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_own(_without_port(host)):
            return "This server does not go by that name. To give it one: python -m flows.serve --allow-host NAME"
        # The port is compared with the request's, not with the socket's, since a tunnel has a port of its own.
        if origin is not None and origin.lower().partition("://")[2] not in {host, *self._allowed}:
            return "This server answers only its own pages. Behind a proxy: python -m flows.serve --allow-host NAME"
        return None

    def _is_own(self, name: str) -> bool:
        """Return whether `name` is this server's. A foreign site can point its name here, but not use our address."""
        try:
            return ipaddress.ip_address(name).is_loopback or self._is_on_a_network
        except ValueError:
            return bool(name) and name in self._names


def _without_port(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def queue_sqlite_writers() -> None:
    """Make each transaction take SQLite's write lock as it begins, where it waits for its turn.

    Prefect begins most as readers. SQLite refuses at once to let a reader write if another has written meanwhile, as
    the recorder of a run's tasks does all the time. The server answers that with 503, and the UI does not ask again.
    """
    from prefect.server.database import provide_database_interface
    from prefect.server.database.configurations import AioSqliteConfiguration
    from prefect.server.database.dependencies import set_database_config

    class Queueing(AioSqliteConfiguration):
        def begin_transaction(self, session: Any, with_for_update: bool = False) -> Any:
            return super().begin_transaction(session, with_for_update=True)

    usual = provide_database_interface().database_config
    if isinstance(usual, AioSqliteConfiguration):
        set_database_config(Queueing(connection_url=usual.connection_url))


def serve(listener: socket.socket, with_ui: bool, host: str, allowed_hosts: Sequence[str]) -> None:
    import uvicorn
    from filelock import FileLock
    from prefect.server.api.server import create_app
    from prefect.server.database import provide_database_interface
    from prefect.settings import get_current_settings

    async def main() -> None:
        queue_sqlite_writers()
        home = get_current_settings().home
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(home / "rota-migration.lock", timeout=300):  # two runs may start on one new database
            await provide_database_interface().create_db()
        app = OwnPagesOnly(create_app(ephemeral=not with_ui, final=True), host, allowed_hosts)
        os.nice(0 if with_ui else 19)  # it shares the cores with training, and nobody is watching it
        settings = uvicorn.Config(app, log_level="error", timeout_keep_alive=30, headers=RESPONSE_HEADERS)
        await uvicorn.Server(settings).serve([listener])

    asyncio.run(main())


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2] == "ui", sys.argv[3], sys.argv[4:])
