"""This module makes a run a Prefect flow, or a part of one. The training decides how it ends, never the server."""

import logging
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger
from prefect.events.worker import EventsWorker
from prefect.exceptions import TerminationSignal
from prefect.logging.handlers import APILogWorker
from prefect.settings import temporary_settings
from prefect.states import Cancelled, State

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import scrub
from flows.cluster.calls import WorkerGroups
from flows.launch.head_start import HeadStart
from flows.launch.session import how_to_resume, run_training, start_workers
from flows.process.errors import Halted, RunFailed, Stopped, printable
from flows.process.threads import in_thread
from flows.report.terminal import places
from flows.runtime.inputs import ResolvedRun
from flows.runtime.scheduler import TaskHandle
from flows.store.snapshot import PARENT
from flows.ui.api import Api, answers
from flows.ui.artifacts import Artifacts
from flows.ui.controls import DELETED, Controls, Repeated
from flows.ui.endings import collapsed, failed_by
from flows.ui.prefect_internals import drop_what_is_unsent, prefect_kept_off_the_terminal
from flows.ui.tasks import Tasks, logged_to_the_run, send_logs

FLUSH_S = 10
RETRIES = 3  # of a request, over 14 s. With more, a finished run would wait minutes for an absent server
log = logging.getLogger("rota")


@dataclass(frozen=True)
class FlowRun:
    """A `FlowRun` says how the UI shows a run or a recipe."""

    flow: str
    name: str
    workflow: str
    folder: Path
    config: Config  # whose secrets no message may show
    how_to_go_on: Callable[[], str]


def run_as_flow(
    resolved: ResolvedRun, workers: WorkerGroups, api: Api, free_slots: Callable[[], None] = lambda: None
) -> None:
    path = resolved.directory.path
    name = f"{path.parent.name} (replay of its parent)" if path.name == PARENT else path.name

    def train(_: Controls) -> State | None:
        with logged_to_the_run(resolved.config):
            run_training(resolved, workers, Tasks().submit, [Artifacts(resolved)], free_slots)
        get_run_logger().info("%s", "\n".join(places(resolved.directory)))
        return collapsed(resolved.directory, resolved.config)

    described = FlowRun(
        "rota", name, resolved.config.workflow.name, path, resolved.config, partial(how_to_resume, resolved)
    )
    perform_as_flow(described, train, api, on_deletion=workers.halt.set)


def perform_as_flow(
    run: FlowRun, work: Callable[[Controls], State | None], api: Api, on_deletion: Callable[[], None]
) -> None:
    """Call `work` in a new flow run, which ends in the state that it returns. What it raises is raised here too."""
    ending: list[BaseException | None] = []
    stop_handler = signal.getsignal(signal.SIGTERM)

    @flow(name=run.flow, flow_run_name=run.name.replace("{", "{{").replace("}", "}}"), persist_result=False)
    def rota(workflow: str, run_dir: str) -> Any:
        if callable(stop_handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, stop_handler)  # in place of Prefect's, which would call it a crash
        controls = Controls(on_deletion)
        try:
            with Repeated(controls.check):
                state = work(controls)
        except BaseException as error:
            if isinstance(error, Halted | Stopped) and controls.is_deleted:
                error = Stopped(DELETED)
            ending.append(error)
            if isinstance(error, Stopped):
                return Cancelled(message=f"{error} {run.how_to_go_on()}".strip())
            if isinstance(error, RunFailed | Refusal):
                get_run_logger().error("%s", printable(scrub(str(error), run.config)))
                return failed_by(error, run.config)
            raise
        ending.append(None)
        return state

    if api.own:
        try:
            api.own.wait_until_up()
        except RunFailed as error:
            raise RunFailed(f"{error}\n{run.how_to_go_on()}") from None
    with temporary_settings(api.settings() | {"client.max_retries": RETRIES}), prefect_kept_off_the_terminal():
        try:
            state = rota(run.workflow, str(run.folder), return_state=True)
            if not ending:
                state.result()  # it raises what kept the flow from starting
        except Exception as error:
            if not ending:
                cause = f"Prefect's server at {api.url} did not take the run: {error}"
                raise RunFailed(f"{cause}\n{run.how_to_go_on()}") from error
            if ending == [None]:
                log.warning("The run is complete, but Prefect's server could not be told: %s", error)
        finally:
            in_thread("flush", lambda: _flush(api)).result()  # under a notebook's event loop Prefect would not wait
    if ending[0]:
        raise ending[0]


def train_in_this_flow_run(
    resolved: ResolvedRun, head_start: HeadStart, tasks: Tasks, controls: Controls, step: str = ""
) -> None:
    """Start the workers and train, in a flow run that has begun. `step` names the run among those of a recipe."""

    def submit(title: str, work: Callable[[], None], after: list[TaskHandle]) -> TaskHandle:
        return tasks.submit(f"{step}: {title}" if step else title, work, after)

    with ExitStack() as stack:
        artifacts = Artifacts(resolved, step)  # before the workers, so that the viewer's link is there from the start
        stack.callback(artifacts.close)
        slots = stack.enter_context(ExitStack())
        try:
            workers = slots.enter_context(start_workers(resolved, head_start))
            controls.on_pause = workers.halt.set
            run_training(resolved, workers, submit, [artifacts], slots.close)
        except TerminationSignal:
            log.warning("%s %s", DELETED if controls.is_deleted else "Stopped.", how_to_resume(resolved))
            slots.close()
            send_logs()  # Prefect is about to end the process without it
            raise


def _flush(api: Api) -> None:
    """Wait for the task states, which travel as events that a server records a moment after it gets them."""
    patience_s = FLUSH_S if answers(api.url) else 0
    for worker in (APILogWorker, EventsWorker):
        with suppress(Exception):
            worker.drain_all(timeout=patience_s)
    with suppress(ImportError, AttributeError):
        drop_what_is_unsent()
    if api.own:
        time.sleep(1)
