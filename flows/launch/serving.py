"""This module serves Prefect's UI with a deployment for each experiment."""

import os
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.load import CONF_DIR, options
from flows.process.guards import keep_password, listen
from flows.ui.api import (
    VIEWED_FOLDER,
    VIEWER,
    Api,
    OwnServer,
    announced,
    answers,
    configured_api,
    configured_password,
    password_file,
)
from flows.ui.folders import VARIABLE as RUNS_FOLDER

POLL_S = 2


def serve(host: str, port: int, runs_folder: str, limit: int, allowed_hosts: Sequence[str] = ()) -> None:
    from prefect.settings import temporary_settings

    for option, text in {"--host": host, "--runs-folder": runs_folder}.items():
        if not text.strip():  # it would mean every interface, or the server's own folder
            raise Refusal(f"{option} is empty. Give it a value, or leave it out.")
    folder = os.environ[RUNS_FOLDER] = os.path.abspath(os.path.expanduser(runs_folder))
    with ExitStack() as stack:
        api = configured_api()
        if api is None:
            os.environ[VIEWED_FOLDER] = folder
            api = _start_server(stack, host, port, allowed_hosts)
        elif allowed_hosts:
            raise Refusal("--allow-host would do nothing: with PREFECT_API_URL set, no server is started.")
        elif not answers(api.url):
            raise Refusal(
                f"No server answers at PREFECT_API_URL={api.url}. Start it, or unset that to have one started."
            )
        settings = api.settings()
        os.environ.update({setting.name: value for setting, value in settings.items()})  # for the runs' processes
        stack.enter_context(temporary_settings(settings))
        _run_deployments(api, folder, limit)


def _start_server(stack: ExitStack, host: str, port: int, allowed_hosts: Sequence[str]) -> Api:
    listener = listen(host, port, allowed_hosts)
    password, how_to_log_in = _password()
    env = {
        "PREFECT_SERVER_API_AUTH_STRING": password,
        # A relative address, so that the page also works through a tunnel or a proxy.
        "PREFECT_UI_API_URL": os.environ.get("PREFECT_UI_API_URL", "/api"),
    }
    server = OwnServer(listener, with_ui=True, env=env, names=[host, *allowed_hosts])
    stack.callback(server.close)
    server.wait_until_up()
    stack.enter_context(announced(server.url, Path(os.environ[VIEWED_FOLDER])))
    print(how_to_log_in, flush=True)
    return Api(server.url, server, password)


def _password() -> tuple[str, str]:
    """Return the server's password, and a line on logging in that is safe to keep in a log."""
    configured = configured_password()
    if configured:
        return configured, "To log in, give your PREFECT_SERVER_API_AUTH_STRING, or else your PREFECT_API_AUTH_STRING."
    try:
        path = password_file()
        return keep_password(path), f"To log in, paste the whole line from: cat {shlex.quote(str(path))}"
    except OSError as error:
        raise Refusal(f"The password cannot be kept in '{password_file()}': {error}. Set PREFECT_HOME.") from error


def _run_deployments(api: Api, runs_folder: str, limit: int) -> None:
    import asyncio

    from prefect.runner import Runner
    from prefect.settings import get_current_settings
    from prefect.types.entrypoint import EntrypointType

    from flows.ui.controls import Repeated, resume_what_is_due
    from flows.ui.deployed import fork, recipe, resume, train

    runner = Runner(name="rota", limit=limit, query_seconds=POLL_S, pause_on_shutdown=False)
    # The form sends null for an empty field, which only the flow's own check of its parameters accepts.
    common: dict[str, Any] = {"entrypoint_type": EntrypointType.MODULE_PATH, "enforce_parameter_schema": False}
    deployments: list[Any] = []
    for name in options("experiment"):
        parameters = {"experiment": name, "runs_folder": runs_folder}
        deployments.append(runner.add_flow(train, name, parameters=parameters, description=_about(name), **common))
    # Prefect crashes a run that lacks a required parameter, before the flow can say which field is empty.
    deployments.append(runner.add_flow(resume, "resume", parameters={"run_dir": ""}, **common))
    deployments.append(runner.add_flow(fork, "fork", parameters={"run_dir": "", "new_dir": ""}, **common))
    deployments.append(runner.add_flow(recipe, "recipe", **common))
    address = api.url.removesuffix("/api")
    if api.own:
        print(f"The runs in {runs_folder} are shown at {address}{VIEWER}/")
    print(f"Rota is ready at {get_current_settings().ui_url or address} (see Deployments)", flush=True)
    with Repeated(partial(resume_what_is_due, deployments)):
        asyncio.run(runner.start())


def _about(experiment: str) -> str:
    lines = (CONF_DIR / "experiment" / f"{experiment}.yaml").read_text(encoding="utf-8").splitlines()[1:]
    return " ".join(line.removeprefix("# ") for line in takewhile(lambda line: line.startswith("#"), lines))
