"""Prefect's UI with a deployment for each experiment."""

import os
import socket
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.load import CONF_DIR, options
from flows.ui.api import OwnServer, announced, answers

POLL_S = 2


def serve(host: str, port: int, runs_folder: str, limit: int) -> None:
    from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

    with ExitStack() as stack:
        url = get_current_settings().api.url
        if not url:
            url = _start_server(stack, host, port)
            os.environ["PREFECT_API_URL"] = url  # for the runs, which are processes of their own
            stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
        elif not answers(url):
            raise Refusal(f"No server answers at PREFECT_API_URL={url}. Start it, or unset that to have one started.")
        _run_deployments(url, str(Path(runs_folder).expanduser().absolute()), limit)


def _start_server(stack: ExitStack, host: str, port: int) -> str:
    try:
        listener = socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise Refusal(f"Cannot listen on {host}:{port} ({error}). Choose another with --port.") from error
    # A relative address, so that the page also works through a tunnel or a proxy.
    server = OwnServer(listener, with_ui=True, env={"PREFECT_UI_API_URL": os.environ.get("PREFECT_UI_API_URL", "/api")})
    stack.callback(server.close)
    server.wait_until_up()
    stack.enter_context(announced(server.url))
    return server.url


def _run_deployments(url: str, runs_folder: str, limit: int) -> None:
    import asyncio

    from prefect.runner import Runner
    from prefect.settings import get_current_settings
    from prefect.types.entrypoint import EntrypointType

    from flows.ui.deployed import fork, resume, train

    runner = Runner(name="rota", limit=limit, query_seconds=POLL_S, pause_on_shutdown=False)
    # The form sends null for an empty field, which only the flow's own check of its parameters accepts.
    common: dict[str, Any] = {"entrypoint_type": EntrypointType.MODULE_PATH, "enforce_parameter_schema": False}
    for name in options("experiment"):
        parameters = {"experiment": name, "runs_folder": runs_folder}
        runner.add_flow(train, name, parameters=parameters, description=_about(name), **common)
    runner.add_flow(resume, "resume", **common)
    runner.add_flow(fork, "fork", **common)
    print(f"Rota is ready at {get_current_settings().ui_url or url.removesuffix('/api')} (see Deployments)", flush=True)
    asyncio.run(runner.start())


def _about(experiment: str) -> str:
    """The comment at the top of its file."""
    lines = (CONF_DIR / "experiment" / f"{experiment}.yaml").read_text(encoding="utf-8").splitlines()[1:]
    return " ".join(line.removeprefix("# ") for line in takewhile(lambda line: line.startswith("#"), lines))
