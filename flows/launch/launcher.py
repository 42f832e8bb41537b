"""Starts a run from a terminal or a script. What is slow to import is imported once it is needed."""

import logging
import signal
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import NoReturn

from conf.errors import Refusal
from conf.schema import Config
from flows.launch.arguments import config_from_arguments, run_command
from flows.process.environment import keep_off_the_proxy
from flows.process.errors import Stopped, printable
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
    from flows.cluster.connect import adopt_ray_address
    from flows.launch.prepare import choose_directory, is_finished
    from flows.launch.session import how_to_resume, prepare_run, start_workers
    from flows.ui.api import prefect_api

    keep_off_the_proxy()
    adopt_ray_address(config.cluster)
    _require_lasting_folder(choose_directory(config).path)
    if is_finished(config):
        log.info("The run in %s is already finished. Raise runtime.num_episode to go on.", config.runtime.output_dir)
        return choose_directory(config).path
    with prepare_run(config) as prepared:
        try:
            watchdog.advise(how_to_resume(prepared))
            log.info("Run directory: %s", prepared.directory.path)
            with prefect_api() as api, ExitStack() as slots:  # the server, Ray and the workers start side by side
                workers = slots.enter_context(start_workers(prepared))
                from flows.launch.flow_run import run_as_flow

                run_as_flow(prepared, workers, api, slots.close)
        except Stopped as stop:
            raise Stopped(f"{stop} {how_to_resume(prepared)}") from None
    return prepared.directory.path


def _require_lasting_folder(run_path: Path) -> None:
    """`ray job submit --working-dir` starts the command in a copy that Ray deletes, on one node."""
    if "/runtime_resources/working_dir_files/" in str(run_path):
        raise Refusal(
            f"The run directory '{run_path}' would be in Ray's temporary copy of the job's files. "
            "Set runtime.output_dir to an absolute path that all nodes share."
        )
