"""Start a new run from an episode of another, with its optimizers. The other run is only read."""

import argparse

from flows.launch.arguments import add_episode_argument, run_command
from flows.launch.launcher import launch_from_terminal
from flows.launch.resuming import forked_config


def main() -> None:
    parser = argparse.ArgumentParser("python -m flows.fork", description=__doc__)
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("new_dir", metavar="NEW_DIR")
    add_episode_argument(parser)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as algorithm.kl_coef=0.1")
    arguments = parser.parse_intermixed_args()
    launch_from_terminal(forked_config(arguments.run_dir, arguments.new_dir, arguments.episode, arguments.overrides))


if __name__ == "__main__":
    run_command(main)
