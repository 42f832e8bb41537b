"""`--episode`, by which a command names a checkpoint."""

import argparse


def add_episode_argument(parser: argparse.ArgumentParser) -> None:
    meaning = "the checkpoint's episode, or `best`. Default: the newest"
    parser.add_argument("--episode", type=episode, metavar="N", help=meaning)


def episode(text: str) -> int | str:
    return text if text == "best" else int(text)
