"""Continues a run from the stage where it stopped."""

import argparse
from collections.abc import Sequence

from conf.load import reload_config
from conf.schema import Config
from flows.launch.arguments import run_command
from flows.launch.launcher import launch_from_terminal
from flows.store.code import check_originals
from flows.store.continuity import check_no_secret_is_missing
from flows.store.directory import RunDirectory


def resumed_config(run_dir: str, overrides: Sequence[str] = ()) -> Config:
    directory = RunDirectory(run_dir)
    directory.require_marker()
    config = reload_config(directory.settings(), overrides)
    config.runtime.output_dir = str(directory.path)  # it may have moved
    check_no_secret_is_missing(config)
    check_originals(config, directory)
    return config


def main() -> None:
    parser = argparse.ArgumentParser("python -m flows.resume", description=__doc__)
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as runtime.num_episode=200")
    arguments = parser.parse_args()
    launch_from_terminal(resumed_config(arguments.run_dir, arguments.overrides))


if __name__ == "__main__":
    run_command(main)
