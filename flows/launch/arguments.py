"""All commands share these arguments, this exit status, and errors without a traceback."""

import argparse
import gc
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from conf.errors import Refusal
from conf.load import as_yaml, load_settings, options
from conf.loading.compose import Sources
from conf.other_names import refuse_other_names
from conf.schema import Config
from conf.secrets import scrub
from conf.sweep import SweepPoint, load_sweep
from flows.process.errors import RunFailed, Stopped, printable

YOUNG_OBJECTS = 50_000  # between two garbage collections. Python's 700 spends a tenth of the imports' time on them
_loaded: list[Config] = []  # this command's settings, whose secrets its last message must not show


def config_from_arguments(command: str, description: str | None, workflow: str | None = None) -> Config:
    settings = settings_from_arguments(command, description, workflow)
    if not isinstance(settings, Config):
        raise Refusal(f"`python -m {command}` takes one set of settings. --multirun is for the commands that run.")
    return settings


def settings_from_arguments(command: str, description: str | None, workflow: str | None) -> Config | list[SweepPoint]:
    """Return the settings, or with `--multirun` the sweep's points. With `--cfg`, print them and exit."""
    parser = _parser(command, description)
    arguments, unknown = parser.parse_known_intermixed_args()
    if unknown:
        flags = [text.lstrip("-").partition("=")[0].replace("-", "_") for text in unknown if text.startswith("--")]
        refuse_other_names(flags, workflow)
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. A setting is written KEY=VALUE.")
    if not arguments.cfg and (arguments.resolve or arguments.package):
        parser.error("--resolve and --package go with --cfg job.")
    sources = Sources(arguments.config_dir, arguments.config_path, arguments.config_name)
    if arguments.multirun:
        points = load_sweep(arguments.overrides, sources, workflow)
        shown = {f"---\n# {' '.join(point.swept)}\n": point.config for point in points}
    else:
        shown = {"": load_settings(arguments.overrides, sources, workflow)}
    _loaded[:] = shown.values()
    if arguments.cfg:
        for heading, config in shown.items():
            print(heading + as_yaml(config, arguments.resolve, arguments.package), end="", flush=True)
        sys.exit(0)
    return points if arguments.multirun else shown[""]


def _parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m {command}",
        description=description,
        epilog="\n".join(f"{group}: {', '.join(options(group))}" for group in ("experiment", "workflow", "cluster")),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="such as +experiment=tiny runtime.seed=1")
    add("--config-dir", "-cd", help="a folder with your own workflow/, experiment/ or other groups")
    add("--config-name", "-cn", help="a YAML file of your own settings")
    add("--config-path", "-cp", help="the folder of that file and of its groups")
    add("--multirun", "-m", action="store_true", help="a run for each combination, as in runtime.seed=1,2")
    add("--cfg", "-c", choices=["job"], help="print the settings, and run nothing")
    add("--resolve", action="store_true", help="with --cfg: values in place of ${...}")
    add("--package", "-p", help="with --cfg: only this section, such as models.policy")
    return parser


def run_command(main: Callable[[], int | None]) -> NoReturn:
    """Exit with 0 when done, with 2 if refused before any work, and with 1 if failed or stopped while running."""
    gc.set_threshold(YOUNG_OBJECTS)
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
    text = str(message)
    for config in _loaded:
        text = scrub(text, config)
    print(printable(text), file=sys.stderr)
    return status


def add_episode_argument(parser: argparse.ArgumentParser) -> None:
    meaning = "an episode, or `best`. Default: that of the newest checkpoint"
    parser.add_argument("--episode", type=_episode, metavar="N", help=meaning)


def _episode(text: str) -> int | str:
    return text if text == "best" else int(text)
