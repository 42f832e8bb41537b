"""Starts a run from a terminal or a script. What is slow to import is imported once it is needed."""

import logging
import signal
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import NoReturn

from conf.schema import Config
from flows.launch.arguments import config_from_arguments, run_command
from flows.process.errors import printable
from flows.process.signals import Watchdog, stopped_by

log = logging.getLogger("rota")


def launch(config: Config) -> Path:
    """Runs or resumes what `config` describes, and returns the run directory. Raises `Refusal` or `RunFailed`.

    SIGTERM raises `Stopped`. If the run has not ended 24 s later, the process exits with status 1.
    """
    with stopped_by(signal.SIGTERM) as watchdog:
        return _launch(deepcopy(config), watchdog)


def launch_from_terminal(config: Config) -> None:
    from flows.report.terminal import TerminalHandler, summary
    from flows.store.directory import RunDirectory
    from flows.ui.logs import Scrubber

    log.addHandler(TerminalHandler())
    log.addFilter(Scrubber(config))
    log.setLevel(logging.INFO)
    log.propagate = False
    with stopped_by(signal.SIGINT, signal.SIGTERM) as watchdog:
        path = _launch(config, watchdog)
    print(printable(summary(RunDirectory(path))))


def train_command(command: str, description: str | None, workflow: str | None = None) -> NoReturn:
    run_command(lambda: launch_from_terminal(config_from_arguments(command, description, workflow)))


def _launch(config: Config, watchdog: Watchdog) -> Path:
    from flows.launch.session import start_or_resume, start_workers
    from flows.runtime.inputs import Prepared
    from flows.ui.api import prefect_api

    def train(prepared: Prepared) -> None:
        with prefect_api() as api, ExitStack() as slots:  # the server, Ray and the workers start side by side
            workers = slots.enter_context(start_workers(prepared))
            from flows.launch.flow_run import run_as_flow

            run_as_flow(prepared, workers, api, slots.close)

    return start_or_resume(config, watchdog, train)
