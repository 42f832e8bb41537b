"""This module makes a run from the command line a Prefect flow. The training decides how it ends, never the server."""

import logging
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from prefect import flow, get_run_logger
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import temporary_settings
from prefect.states import Cancelled

from conf.errors import Refusal
from conf.secrets import scrub
from flows.cluster.calls import WorkerGroups
from flows.launch.session import how_to_resume, run_training
from flows.process.errors import Halted, RunFailed, Stopped, printable
from flows.process.threads import in_thread
from flows.report.terminal import places
from flows.runtime.inputs import ResolvedRun
from flows.store.snapshot import PARENT
from flows.ui.api import Api, answers
from flows.ui.artifacts import Artifacts
from flows.ui.controls import DELETED, Controls, Repeated
from flows.ui.endings import collapsed, failed_by
from flows.ui.prefect_internals import drop_what_is_unsent, prefect_kept_off_the_terminal
from flows.ui.tasks import Tasks, logged_to_the_run

FLUSH_S = 10
RETRIES = 3  # of a request, over 14 s. With more, a finished run would wait minutes for an absent server
log = logging.getLogger("rota")


def run_as_flow(
    resolved: ResolvedRun, workers: WorkerGroups, api: Api, free_slots: Callable[[], None] = lambda: None
) -> None:
    ending: list[BaseException | None] = []
    stop_handler = signal.getsignal(signal.SIGTERM)
    path = resolved.directory.path
    name = f"{path.parent.name} (replay of its parent)" if path.name == PARENT else path.name

    @flow(name="rota", flow_run_name=name.replace("{", "{{").replace("}", "}}"), persist_result=False)
    def rota(workflow: str, run_dir: str) -> Any:
        if callable(stop_handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, stop_handler)  # in place of Prefect's, which would call it a crash
        controls = Controls(on_deletion=workers.halt.set)
        try:
            with logged_to_the_run(resolved.config), Repeated(controls.check):
                run_training(resolved, workers, Tasks().submit, [Artifacts(resolved)], free_slots)
            get_run_logger().info("%s", "\n".join(places(resolved.directory)))
        except BaseException as error:
            if isinstance(error, Halted) and controls.is_deleted:
                error = Stopped(DELETED)
            ending.append(error)
            if isinstance(error, Stopped):
                return Cancelled(message=f"{error} {how_to_resume(resolved)}")
            if isinstance(error, RunFailed | Refusal):
                get_run_logger().error("%s", printable(scrub(str(error), resolved.config)))
                return failed_by(error, resolved.config)
            raise
        ending.append(None)
        return collapsed(resolved.directory, resolved.config)

    if api.own:
        try:
            api.own.wait_until_up()
        except RunFailed as error:
            raise RunFailed(f"{error}\n{how_to_resume(resolved)}") from None
    with temporary_settings(api.settings() | {"client.max_retries": RETRIES}), prefect_kept_off_the_terminal():
        try:
            state = rota(resolved.config.workflow.name, str(path), return_state=True)
            if not ending:
                state.result()  # it raises what kept the flow from starting
        except Exception as error:
            if not ending:
                cause = f"Prefect's server at {api.url} did not take the run: {error}"
                raise RunFailed(f"{cause}\n{how_to_resume(resolved)}") from error
            if ending == [None]:
                log.warning("The run is complete, but Prefect's server could not be told: %s", error)
        finally:
            in_thread("flush", lambda: _flush(api)).result()  # under a notebook's event loop Prefect would not wait
    if ending[0]:
        raise ending[0]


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
