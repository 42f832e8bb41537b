"""Start Prefect's UI with a deployment for each experiment, and run what is started there."""

import argparse
import os

from flows.launch.arguments import run_command
from flows.launch.serving import serve


def main() -> None:
    parser = argparse.ArgumentParser("python -m flows.serve", description=__doc__)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")
    parser.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="a further name of it, such as a proxy's"
    )
    parser.add_argument("--port", type=int, default=int(os.environ.get("PREFECT_SERVER_API_PORT", 4200)))
    parser.add_argument("--runs-folder", default="outputs", help="where run directories are made (default: outputs)")
    parser.add_argument(
        "--limit", type=int, default=1, help="runs at a time; each takes the GPUs that it sees (default: 1)"
    )
    arguments = parser.parse_args()
    serve(arguments.host, arguments.port, arguments.runs_folder, arguments.limit, arguments.allow_host)


if __name__ == "__main__":
    run_command(main)
