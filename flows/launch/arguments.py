"""What all commands share: their arguments, their exit status, and errors without a traceback."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from conf.errors import Refusal
from conf.load import load_config, options
from conf.schema import Config
from flows.process.errors import RunFailed, Stopped, printable


def config_from_arguments(command: str, description: str | None, workflow: str | None = None) -> Config:
    parser = argparse.ArgumentParser(
        f"python -m {command}",
        description=description,
        epilog="\n".join(f"{group}: {', '.join(options(group))}" for group in ("experiment", "workflow", "cluster")),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as +experiment=tiny runtime.seed=1")
    parser.add_argument("--config-dir", "-cd", help="a folder with your own workflow/ and experiment/ files")
    arguments = parser.parse_intermixed_args()
    return load_config(arguments.overrides, arguments.config_dir, workflow)


def run_command(main: Callable[[], int | None]) -> NoReturn:
    """Exit status 0: done. 2: refused before any work. 1: failed or stopped while running."""
    try:
        status = main() or 0
        sys.stdout.flush()
    except Refusal as refusal:
        status = _complain(refusal, 2)
    except (RunFailed, Stopped) as failure:
        status = _complain(failure, 1)
    except KeyboardInterrupt:
        status = _complain("Stopped.", 1)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    sys.exit(status)


def _complain(message: object, status: int) -> int:
    print(printable(str(message)), file=sys.stderr)
    return status
