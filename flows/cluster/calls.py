"""The driver calls ranks through `WorkerGroups`, and a `Waiter` waits for them until a deadline or the first error."""

import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from threading import Event
from typing import Any, Generic, Literal, Protocol, TypeVar

from conf.errors import Refusal
from flows.cluster.link import require_link
from flows.process.errors import Halted, NotFinite, RunFailed, WorkerLost
from stages.worker.worker import Report

Lane = Literal["compute", "transfer", "write", "parallel"]
Result = TypeVar("Result")
POLL_S = 0.1
COLLECTIVE_ERROR = re.compile(r"^Dist\w*Error|^RuntimeError.*(gloo|NCCL|by peer)", re.DOTALL)


@dataclass(frozen=True)
class Call(Generic[Result]):
    """A `Call` is a method of `Worker` in progress on one rank. `Result` is the type of its report's `value`."""

    worker_group: str
    rank: int
    model: str
    future: Future[Report]


class WorkerGroups(Protocol):
    halt: Event  # set when the run ends, so that no thread goes on waiting

    def wait_until_ready(self) -> None:
        """Wait until every worker group is up. A group that was stopped starts anew, with nothing loaded."""

    def stop(self, worker_groups: Iterable[str]) -> None: ...

    def submit(
        self, worker_group: str, rank: int, lane: Lane, method: Callable[..., Any], model: str, *args: Any
    ) -> Call: ...

    def share(self, value: Any) -> Any:
        """Return an argument that many calls can take without a copy each."""

    def dead_groups(self) -> set[str]: ...

    def stacks(self, worker_group: str, rank: int) -> str: ...

    def host(self, worker_group: str, rank: int) -> str:
        """Return the rank's node address."""

    def name(self, worker_group: str, rank: int) -> str:
        """Describe the rank as a person would look for it."""


class Waiter:
    def __init__(
        self, workers: WorkerGroups, what: str, timeout_s: float, setting: str = "runtime.step_timeout_s"
    ) -> None:
        self.workers, self.what = workers, what
        self._limit = f"{timeout_s:g} s ({setting})"
        self._deadline = time.monotonic() + timeout_s

    def all(self, calls: list[Call], on_report: Callable[[Call, Report], None] | None = None) -> list[Report]:
        pending = list(calls)
        while pending:
            for call in self.some(pending):
                pending.remove(call)
                try:
                    report = self.report(call)
                except WorkerLost as lost:
                    if not lost.worker_groups:  # only a server is gone, and the worker group's other calls will end
                        wait([other.future for other in pending], max(self._deadline - time.monotonic(), 0))
                    raise
                if on_report:
                    on_report(call, report)
        return [call.future.result() for call in calls]

    def some(self, calls: list[Call]) -> list[Call]:
        """Wait briefly, and return the calls that are done, which may be none."""
        if calls:
            wait([call.future for call in calls], POLL_S, FIRST_COMPLETED)
        else:
            time.sleep(POLL_S / 5)
        done = [call for call in calls if call.future.done()]
        require_link()
        if self.workers.halt.is_set():
            raise Halted("the run is ending")
        if not done and time.monotonic() > self._deadline:
            raise WorkerLost(
                f"{self.what} passed its deadline of {self._limit}.{self._who_waits(calls)}",
                {call.worker_group for call in calls},
            )
        return done

    def report(self, call: Call) -> Report:
        where = f"{self.what}, {self.workers.name(call.worker_group, call.rank)}"
        if error := call.future.exception():
            raise WorkerLost(f"{where}: the worker is gone. {_first_lines(error)}", {call.worker_group})
        report = call.future.result()
        failure = report.failure
        if failure is None:
            return report
        if failure.kind == "refusal":
            raise Refusal(failure.message)
        if failure.kind == "engine_lost":
            raise WorkerLost(f"{where}: {failure.message}", models={call.model})
        # A peer's death reaches the survivors as an error in a collective, often before it reaches the driver.
        if COLLECTIVE_ERROR.search(failure.message):
            raise WorkerLost(f"{where}: a peer or the link to it is gone. {failure.message}", {call.worker_group})
        kind = NotFinite if failure.kind == "not_finite" else RunFailed
        raise kind(f"{failure.traceback}\n{where} failed: {failure.message}")

    def _who_waits(self, calls: list[Call]) -> str:
        by_stack: dict[str, list[str]] = {}
        ranks = list(dict.fromkeys((call.worker_group, call.rank) for call in calls))
        with ThreadPoolExecutor(len(ranks) or 1) as threads:  # each may take its time not to answer
            for rank, stack in zip(ranks, threads.map(lambda rank: self.workers.stacks(*rank), ranks), strict=True):
                by_stack.setdefault(stack, []).append(self.workers.name(*rank))
        return "".join(f"\nStill waiting: {'; '.join(names)}\n{stack}" for stack, names in by_stack.items())


def _first_lines(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    return " ".join(lines[:2])[:400]
