"""An `Observer` watches a run. Training never depends on it."""

import logging
from collections.abc import Iterable
from typing import Any

from flows.health.findings import Finding

log = logging.getLogger("rota")


class Observer:
    def step_started(self, title: str) -> None:
        """Note that a step has begun. The step's own thread calls this."""

    def episode_finished(self, metrics: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        """Take the episode's line of metrics.jsonl, and its lines of steps.jsonl."""

    def noticed(self, finding: Finding) -> None:
        """Take a new line of health.jsonl."""

    def went_back(self, episode: int) -> None:
        """Note that a rollback has undone the episodes after `episode`, which the run trains again."""

    def failed(self) -> None:
        """Note that an error or a signal is ending the run before its last episode. `close` follows."""

    def close(self) -> None:
        """Finish up, since the run has ended, well or not."""


class Observers(Observer):
    """`Observers` passes each event to its members. One that fails is reported once, and the run goes on."""

    def __init__(self, members: Iterable[Observer] = ()) -> None:
        self.members = list(members)
        self._reported: set[str] = set()

    def step_started(self, title: str) -> None:
        self._tell("step_started", title)

    def episode_finished(self, metrics: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        self._tell("episode_finished", metrics, steps)

    def noticed(self, finding: Finding) -> None:
        self._tell("noticed", finding)

    def went_back(self, episode: int) -> None:
        self._tell("went_back", episode)

    def close(self) -> None:
        self._tell("close")

    def end(self, error: BaseException | None) -> None:
        if error:
            self._tell("failed")
        self.close()

    def _tell(self, event: str, *args: Any) -> None:
        for member in self.members:
            try:
                getattr(member, event)(*args)
            except Exception as error:
                if (name := type(member).__name__) not in self._reported:
                    self._reported.add(name)
                    log.warning("%s failed, and training goes on without it: %s: %s", name, type(error).__name__, error)
