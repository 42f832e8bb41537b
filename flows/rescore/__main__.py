"""Score a run's stored samples with another reward, and show the groups whose order changes."""

import argparse
import sys
from contextlib import closing

from conf.errors import Refusal
from conf.secrets import redactor_for
from flows.launch.arguments import run_command
from flows.launch.one_process import OneProcess, log_to_stderr, print_errors
from flows.process.errors import RunFailed, printable, scrubbed_errors, scrubbed_log
from flows.rescore.comparison import changed_groups, summary
from flows.rescore.scoring import Rescoring, Selection
from flows.rescore.settings import rescoring_config
from flows.store.directory import RunDirectory


def main(arguments: list[str] | None = None) -> None:
    given = _parser().parse_intermixed_args(arguments)
    if given.show < 0:
        raise Refusal(f"--show is {given.show}; it must be at least 0.")
    directory = RunDirectory(given.run_dir)
    config = rescoring_config(directory, given.overrides)
    redactor, selection = redactor_for(config), Selection(given.episodes, given.held_out, given.task, given.keep)
    with scrubbed_log(redactor), scrubbed_errors(redactor), closing(OneProcess()) as process:
        rescoring = Rescoring(directory, config, selection, process)
        groups = rescoring.groups()
    print(printable(redactor.scrub("\n".join([*changed_groups(groups, given.show), *summary(groups, given.show)]))))
    for reason, count in rescoring.left_out.items():
        print(f"Left out, since {reason}: {count} of the groups.")
    sys.stdout.flush()
    print_errors(rescoring.errors)
    if all(group.has_failed for group in groups):
        raise RunFailed("The reward is missing for every sample.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m flows.rescore", description=__doc__)
    add = parser.add_argument
    add("run_dir", metavar="RUN_DIR")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="such as models.reward.function=rewards.py:strict")
    add("--episodes", type=_episodes, metavar="N[-M]", help="only these episodes")
    add("--held-out", action="store_true", help="the evaluations' samples, in place of those trained on")
    add("--task", metavar="NAME", help="only this task's samples")
    add("--keep", action="append", default=[], metavar="NAME", help="a reward whose stored scores stay")
    add("--show", type=int, default=10, metavar="N", help="the most groups to print, the most changed first (10)")
    return parser


def _episodes(text: str) -> range:
    first, dash, last = text.partition("-")
    if not (first.isdecimal() and (last.isdecimal() or not dash)):
        raise argparse.ArgumentTypeError(f"'{text}' is neither an episode nor a range such as 3-7")
    return range(int(first), int(last or first) + 1)


if __name__ == "__main__":
    log_to_stderr()
    run_command(main)
