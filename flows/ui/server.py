"""This module runs Prefect's server as a process of its own, on a socket that its owner has bound.

Its command is `python -m flows.ui.server FD ui|headless HOST [ALLOWED_HOST...]`. With its UI it also serves the
viewer of the folder in `ROTA_VIEWED_FOLDER`.
"""

import asyncio
import os
import select
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from starlette.routing import Mount, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from flows.process.guards import OwnPagesOnly, PasswordRequired
from flows.ui.api import VIEWED_FOLDER, VIEWER
from flows.ui.following import FollowingPages
from stages.processes.imports import collector_paused

STARTING_NICENESS = 3  # of a run's own server: the checks, Ray and the workers' imports are the longer chain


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


def with_viewer(prefect: ASGIApp, folder: Path, password: str) -> ASGIApp:
    """Return an app that shows the runs in `folder` under `VIEWER`, and leaves all else to `prefect`."""
    from flows.view.app import viewer

    mounted = Router([Mount(VIEWER, PasswordRequired(viewer(folder), password))])

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        is_the_viewers = f"{scope.get('path')}/".startswith(f"{VIEWER}/")
        await (mounted if is_the_viewers else prefect)(scope, receive, send)

    return app


def serve(listener: socket.socket, with_ui: bool, host: str, allowed_hosts: Sequence[str]) -> None:
    os.nice(0 if with_ui else STARTING_NICENESS)
    with collector_paused():
        import uvicorn
        from filelock import FileLock
        from prefect.server.api.server import create_app
        from prefect.server.database import provide_database_interface
        from prefect.settings import get_current_settings

    async def main() -> None:
        with collector_paused():
            queue_sqlite_writers()
            app: ASGIApp = create_app(ephemeral=not with_ui)
        # A run that is refused ends this process without a request, which must not happen during a migration.
        select.select([listener], [], [], 0 if with_ui else None)
        home = get_current_settings().home
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(home / "rota-migration.lock", timeout=300):  # two runs may start on one new database
            await provide_database_interface().create_db()
        if with_ui:
            password = os.environ["PREFECT_SERVER_API_AUTH_STRING"]
            app = with_viewer(FollowingPages(app), Path(os.environ[VIEWED_FOLDER]), password)
        app = OwnPagesOnly(app, host, allowed_hosts)
        os.nice(0 if with_ui else 19)  # it shares the cores with training, and nobody is watching it
        settings = uvicorn.Config(app, log_level="error", timeout_keep_alive=30)
        await uvicorn.Server(settings).serve([listener])

    asyncio.run(main())


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2] == "ui", sys.argv[3], sys.argv[4:])
