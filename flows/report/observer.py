"""Whatever watches a run. Training never depends on it."""

import logging
from collections.abc import Iterable
from typing import Any

log = logging.getLogger("rota")


class Observer:
    def step_started(self, title: str) -> None:
        """Called from the step's own thread."""

    def episode_finished(self, metrics: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        """`metrics` is the episode's line of metrics.jsonl, and `steps` its lines of steps.jsonl."""

    def failed(self) -> None:
        """The run is ending before its last episode, by an error or a signal. `close` follows."""

    def close(self) -> None:
        """The run has ended, well or not."""


class Observers(Observer):
    """Tells each of its members. One that fails is reported once, and the run goes on."""

    def __init__(self, members: Iterable[Observer] = ()) -> None:
        self.members = list(members)
        self._reported: set[str] = set()

    def step_started(self, title: str) -> None:
        self._tell("step_started", title)

    def episode_finished(self, metrics: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        self._tell("episode_finished", metrics, steps)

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
