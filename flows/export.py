"""Write a checkpoint of a run, stopped or running, as a folder for transformers. It needs no cluster or GPU."""

import argparse
import logging

from flows.launch.arguments import add_episode_argument, run_command
from flows.launch.exporting import export_run
from flows.process.errors import printable


def main() -> None:
    parser = argparse.ArgumentParser("python -m flows.export", description=__doc__)
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new or empty folder")
    add_episode_argument(parser)
    parser.add_argument("--model", metavar="NAME", help="another trainer than the run exports, such as the critic")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as models.policy.lora.export=adapter")
    given = parser.parse_intermixed_args()
    log = logging.getLogger("rota")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    episode = export_run(given.run_dir, given.out_dir, given.episode, given.model, given.overrides)
    which = f"of episode {episode}" if episode else "from before training"
    print(printable(f"The model {which} is in {given.out_dir}"))


if __name__ == "__main__":
    run_command(main)
