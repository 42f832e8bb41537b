"""This module runs a trial once, or again after each change of a file."""

import logging
import sys
import traceback
from collections.abc import Callable
from contextlib import closing
from functools import partial

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import redactor_for
from flows.launch.arguments import config_from_arguments
from flows.launch.one_process import OneProcess, print_errors, users_traceback
from flows.process.errors import RunFailed, printable, scrubbed_errors, scrubbed_log
from flows.trial.options import split_arguments
from flows.trial.printing import conversations, score_table
from flows.trial.trial import Trial
from flows.trial.watching import Watched

log = logging.getLogger("rota")


def main() -> None:
    options, sys.argv[1:], description = split_arguments(sys.argv[1:])
    settings = partial(config_from_arguments, "flows.trial", description)
    with closing(OneProcess()) as process:
        trial = Trial(options, process, Watched())
        if options.watch:
            watch(trial, settings)
        else:
            attempt(trial, settings())


def watch(trial: Trial, settings: Callable[[], Config]) -> None:
    """Try again after each change, until the user interrupts it."""
    watched = trial.watched
    while True:
        has_failed = False
        try:
            with watched.noting_opened_files():
                config = settings()
            attempt(trial, config)
        except Exception as error:
            if not watched.files or isinstance(error, BrokenPipeError):  # no edit can mend it
                raise
            is_complete = isinstance(error, Refusal | RunFailed)
            print(printable(str(error) if is_complete else users_traceback(traceback.format_exc())), file=sys.stderr)
            has_failed = True
        if not watched.files:
            raise Refusal("--watch has nothing to watch: the settings name no file of yours.")
        log.info("Watching %s. Ctrl-C ends it.", watched.describe())
        try:
            changed = watched.wait(also_new_modules=has_failed)
        except KeyboardInterrupt:
            return
        log.info("Changed: %s", ", ".join(file.name for file in changed))


def attempt(trial: Trial, config: Config) -> None:
    """Print each task's rollouts with their scores, and raise `RunFailed` if any has gone wrong."""
    redactor, problems = redactor_for(config), []
    with scrubbed_log(redactor), scrubbed_errors(redactor):
        for result in trial.results(config):
            print(printable(redactor.scrub("\n".join([*conversations(result), *score_table(result), ""]))), flush=True)
            if result.printed:
                print(printable(f"The code of `rollout` printed:\n{result.printed}"), file=sys.stderr)
            print_errors(result.errors)
            problems += [f"In {result.title}: {problem}" if result.title else problem for problem in result.problems]
        if problems:
            raise RunFailed("\n".join(problems))
