"""Starts a run from a terminal or a script. What is slow to import is imported once it is needed."""

import logging
import os
import signal
import threading
from pathlib import Path
from typing import Any, NoReturn

from conf.schema import Config
from flows.command import config_from_arguments, run_command
from flows.errors import Stopped

STOP_DEADLINE_S = 25  # Slurm and Prefect both send SIGKILL 30 s after SIGTERM
log = logging.getLogger("rota")


def launch(config: Config) -> Path:
    """Runs or resumes what `config` describes, and returns the run directory. Raises `Refusal` or `RunFailed`."""
    from flows.prepare import choose_directory, is_finished
    from flows.session import accepted, how_to_resume, staffed
    from flows.ui.api import prefect_api

    if is_finished(config):
        log.info("The run in %s is already finished. Raise runtime.num_episode to go on.", config.runtime.output_dir)
        return choose_directory(config).path
    with accepted(config) as prepared:
        log.info("Run directory: %s", prepared.directory.path)
        try:
            with prefect_api() as api, staffed(prepared) as crew:  # the server, Ray and the workers start side by side
                from flows.ui.command_run import run_as_flow

                run_as_flow(prepared, crew, api)
        except Stopped as stop:
            raise Stopped(f"{stop} {how_to_resume(prepared)}") from None
    return prepared.directory.path


def launch_from_terminal(config: Config) -> None:
    from flows.report.terminal import TerminalHandler, printable, summary
    from flows.store.directory import RunDirectory
    from flows.ui.logs import Scrubber

    log.addHandler(TerminalHandler())
    log.addFilter(Scrubber(config))
    log.setLevel(logging.INFO)
    log.propagate = False
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    print(printable(summary(RunDirectory(launch(config)))))


def train_command(command: str, description: str | None, workflow: str | None = None) -> NoReturn:
    run_command(lambda: launch_from_terminal(config_from_arguments(command, description, workflow)))


def _stop(number: int, frame: Any) -> None:
    """Everything stored is whole at any moment, and the workers end with the driver, so the deadline is safe."""
    for other in (signal.SIGINT, signal.SIGTERM):
        signal.signal(other, lambda *_: None)  # a second signal must not interrupt the clean-up
    deadline = threading.Timer(STOP_DEADLINE_S, os._exit, [1])
    deadline.daemon = True
    deadline.start()
    raise Stopped(f"Stopped by {signal.Signals(number).name}.")
