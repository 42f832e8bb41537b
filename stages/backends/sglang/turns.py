"""The turns in progress on one server. Each is a request of its own, which SGLang batches and finds a cache for."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from stages.engines.base import Completion, TurnRequest

WAIT_S = 0.02  # a turn that is ready waits this long for the call before it


class Turns:
    def __init__(self, complete_one: Callable[[TurnRequest], Completion], rows: int) -> None:
        self._complete_one, self._threads = complete_one, ThreadPoolExecutor(rows, thread_name_prefix="turn")
        self._sent: dict[int, Future[Completion]] = {}

    def complete(self, requests: dict[int, TurnRequest]) -> dict[int, Completion]:
        self._sent |= {ticket: self._threads.submit(self._complete_one, one) for ticket, one in requests.items()}
        wait(self._sent.values(), WAIT_S, FIRST_COMPLETED)
        ended = [ticket for ticket, future in self._sent.items() if future.done()]
        return {ticket: self._sent.pop(ticket).result() for ticket in ended}

    def close(self, abort: Callable[[], None]) -> None:
        """Leaves the server idle, as a sync or an offload needs it."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        if any(future.running() for future in self._sent.values()):
            abort()
        self._threads.shutdown()
