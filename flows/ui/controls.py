"""This module gives the UI's Delete and Pause their effect.

Prefect tells a process nothing when its flow run is deleted. Its Pause dialog promises that the run goes on after
the timeout, and its server fails the run at that time instead.
"""

import contextvars
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import State
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Scheduled, Suspended

POLL_S = 2
DELETED = "The run was deleted in the UI."


class Repeated:
    """`Repeated` calls `check` from a thread while its `with` block lasts. A server that is away is asked again."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check, self._ending = check, threading.Event()

    def __enter__(self) -> None:
        threading.Thread(target=contextvars.copy_context().run, args=[self._repeat], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._ending.set()

    def _repeat(self) -> None:
        while not self._ending.wait(POLL_S):
            with suppress(Exception):
                self._check()


class Controls:
    """`Controls.check` calls `on_deletion` once if this flow run is deleted, and `on_pause` if it has been paused."""

    def __init__(self, on_deletion: Callable[[], None]) -> None:
        self.is_deleted = self.is_paused = False
        self.on_pause: Callable[[], None] = lambda: None  # Prefect itself stops a paused run only between two tasks
        self._flow_run, self._on_deletion = UUID(flow_run.id), on_deletion

    def check(self) -> None:
        try:
            with get_client(sync_client=True) as client:
                state = client.read_flow_run(self._flow_run).state
            self.is_paused |= bool(state and state.is_paused())
        except ObjectNotFound as error:
            is_prefects_answer = "Flow run not found" in str(error.http_exc)  # a proxy may say 404 too
            if is_prefects_answer and not self.is_deleted:
                self.is_deleted = True
                self._on_deletion()
        if self.is_paused:
            self.on_pause()


def arrange_to_go_on() -> State | None:
    """Give this flow run, which has stopped for a pause, a state from which it starts again when the pause is over."""
    with get_client(sync_client=True) as client:
        run = client.read_flow_run(UUID(flow_run.id))
        if not (run.state and (run.state.is_paused() or run.state.is_failed())):  # failed, if the pause is over already
            return run.state  # it has been resumed or cancelled meanwhile
        end = run.state.state_details.pause_timeout if run.state.is_paused() else datetime.now(UTC)
        if end is None:
            return run.state  # it waits for Resume
        message = f"Paused with its slots freed. It goes on at {end.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC."
        if run.work_pool_name:  # a worker takes only scheduled runs, for which the UI has no Resume
            state: State = Scheduled(name="Resuming", scheduled_time=end, message=message)
        else:
            state = Suspended(message=message, state_details={"scheduled_time": end})
        return client.set_flow_run_state(run.id, state, force=True).state


def resume_what_is_due(deployments: Sequence[UUID]) -> None:
    """Resume the runs of `deployments` for which `arrange_to_go_on` has set a time that has come."""
    paused = {"deployment_id": {"any_": deployments}, "state": {"type": {"any_": ["PAUSED"]}}}
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(paused)):
            end = run.state and run.state.state_details.scheduled_time
            if end and end <= datetime.now(UTC):
                client.resume_flow_run(run.id)
