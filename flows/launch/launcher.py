"""Starts a run from a terminal or a script. What is slow to import is imported once it is needed."""

import logging
import signal
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, NoReturn

from conf.load import Settings
from conf.schema import Config
from flows.launch.arguments import run_command, settings_from_arguments
from flows.launch.objects import config_for
from flows.process.errors import printable
from flows.process.signals import Watchdog, stopped_by

log = logging.getLogger("rota")


def launch(
    config: Config | Settings,
    *,
    data: Any = None,
    eval_data: Any = None,
    reward: Any = None,
    progress: bool | None = None,
) -> Path:
    """Runs or resumes what `config` describes, and returns the run directory. Raises `Refusal` or `RunFailed`.

    `config` may also be what `load_config` takes. `data` and `eval_data` are paths, lists of rows or `Dataset`s, and
    `reward` is a function, or a list or a dict of them. By default `progress` is shown unless the program has given
    the logger `rota` a handler.

    SIGTERM raises `Stopped`. If the run has not ended 24 s later, the process exits with status 1.
    """
    from flows.report.progress import in_a_notebook, showing_progress
    from stages.user_code import forget_imported_files

    forget_imported_files()  # a notebook may have edited them since its last launch
    own = config_for(config, data, eval_data, reward)
    shows = not log.handlers if progress is None else progress
    with (
        showing_progress(not in_a_notebook()) if shows else nullcontext(),  # stdout is the program's
        stopped_by(signal.SIGTERM) as watchdog,
    ):
        return _launch(own, watchdog)


def launch_from_terminal(config: Config) -> None:
    from flows.report.progress import showing_progress
    from flows.report.terminal import summary
    from flows.store.directory import RunDirectory

    with showing_progress(), stopped_by(signal.SIGINT, signal.SIGTERM) as watchdog:
        path = _launch(config, watchdog)
    print(printable(summary(RunDirectory(path))))


def train_command(command: str, description: str | None, workflow: str | None = None) -> NoReturn:
    def main() -> None:
        settings = settings_from_arguments(command, description, workflow)
        if isinstance(settings, Config):
            launch_from_terminal(settings)
        else:
            from flows.launch.sweep import run_sweep

            run_sweep(settings, launch_from_terminal)

    run_command(main)


def _launch(config: Config, watchdog: Watchdog) -> Path:
    from flows.report.progress import activity

    activity.update("checking the settings, and reading the data and the models")
    from flows.launch.session import start_or_resume, start_workers
    from flows.runtime.inputs import ResolvedRun
    from flows.ui.api import prefect_api

    def train(resolved: ResolvedRun) -> None:
        activity.update("starting the workers")
        log.info("Starting the workers.")
        with prefect_api() as api, ExitStack() as slots:  # the server, Ray and the workers start side by side
            workers = slots.enter_context(start_workers(resolved))
            from flows.launch.flow_run import run_as_flow

            run_as_flow(resolved, workers, api, slots.close)

    return start_or_resume(config, watchdog, train)
