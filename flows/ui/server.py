"""Prefect's server, as a process of its own on a socket that its owner has bound: `server.py FD ui|headless`."""

import asyncio
import os
import socket
import sys


def serve(listener: socket.socket, with_ui: bool) -> None:
    import uvicorn
    from filelock import FileLock
    from prefect.server.api.server import create_app
    from prefect.server.database import provide_database_interface
    from prefect.settings import get_current_settings

    async def main() -> None:
        home = get_current_settings().home
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "rota-migration.lock", timeout=300):  # two runs may start on one new database
            await provide_database_interface().create_db()
        app = create_app(ephemeral=not with_ui, final=True)
        os.nice(0 if with_ui else 19)  # it shares the cores with training, and nobody is watching it
        await uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_keep_alive=30)).serve([listener])

    asyncio.run(main())


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), with_ui=sys.argv[2] == "ui")
