"""Continue a run from the stage where it stopped, with other settings if you give some."""

import argparse

from flows.launch.arguments import run_command
from flows.launch.launcher import launch_from_terminal
from flows.launch.resuming import resumed_config


def main() -> None:
    parser = argparse.ArgumentParser("python -m flows.resume", description=__doc__)
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as runtime.num_episode=200")
    arguments = parser.parse_args()
    launch_from_terminal(resumed_config(arguments.run_dir, arguments.overrides))


if __name__ == "__main__":
    run_command(main)
