"""Show a folder of runs in a browser: their curves, prompts and samples. It follows live runs, and only reads."""

import argparse
import os
import shlex
from contextlib import suppress
from pathlib import Path

import uvicorn

from conf.errors import Refusal
from flows.launch.arguments import run_command
from flows.process.guards import OwnPagesOnly, PasswordRequired, keep_password, listen, password_file
from flows.view.app import viewer

PASSWORD_VARIABLES = ("PREFECT_SERVER_API_AUTH_STRING", "PREFECT_API_AUTH_STRING")


def main() -> None:
    parser = argparse.ArgumentParser("python -m flows.view", description=__doc__)
    add = parser.add_argument
    add("folder", metavar="FOLDER", nargs="?", default="outputs", help="a folder of runs, or a run (default: outputs)")
    add("--port", type=int, default=4300, help="0 takes a free one (default: 4300)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a further name of it, such as a proxy's")
    arguments = parser.parse_args()
    folder, host = Path(arguments.folder).expanduser(), arguments.host
    if not os.path.isdir(folder):
        raise Refusal(f"'{folder}' is not a folder. Name a run directory, or a folder that holds some.")
    if not host.strip():  # a socket would take that for every interface
        raise Refusal("--host is empty. Name an address, or leave the option out for loopback.")
    listener = listen(host, arguments.port, arguments.allow_host)
    password, source = _password()
    app = OwnPagesOnly(PasswordRequired(viewer(folder), password), host, arguments.allow_host)
    print(f"To log in, paste {source}")
    print(f"The runs in {folder.absolute()} are at http://{host}:{listener.getsockname()[1]}/", flush=True)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


def _password() -> tuple[str, str]:
    """Return the password of `flows.serve`, and words for where it is that are safe to keep in a log."""
    for variable in PASSWORD_VARIABLES:
        if os.environ.get(variable):
            return os.environ[variable], f"your {variable}"
    file = password_file()
    try:
        return keep_password(file), f"the whole line from: cat {shlex.quote(str(file))}"
    except OSError as error:
        raise Refusal(f"The password cannot be kept in '{file}': {error}. Set PREFECT_HOME.") from error


if __name__ == "__main__":
    run_command(main)
