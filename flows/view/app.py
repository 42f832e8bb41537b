"""`viewer` is the ASGI app that shows a folder of runs."""

from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route


def viewer(folder: Path) -> Starlette:
    def runs(request: Request) -> Response:
        return PlainTextResponse("\n".join(sorted(marker.parent.name for marker in folder.glob("*/run.json"))))

    return Starlette(routes=[Route("/", runs)])
