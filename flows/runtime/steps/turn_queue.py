"""The turns that wait for one replica of the generator."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count

from stages.engines.base import Completion, TurnRequest

Exchange = Callable[[dict[int, TurnRequest]], Awaitable[dict[int, Completion]]]


class TurnQueue:
    """One call is in flight. It hands over the turns that are ready, and brings back those that have ended."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._tickets = exchange, count()
        self._ready: dict[int, TurnRequest] = {}
        self._awaited: dict[int, asyncio.Future[Completion]] = {}
        self._has_work = asyncio.Event()

    async def complete(self, request: TurnRequest) -> Completion:
        ticket = next(self._tickets)
        self._ready[ticket] = request
        self._awaited[ticket] = asyncio.get_running_loop().create_future()
        self._has_work.set()
        return await self._awaited[ticket]

    async def serve(self) -> None:
        """Until it is cancelled, or its replica is lost."""
        try:
            while await self._has_work.wait():
                ready, self._ready = self._ready, {}
                for ticket, completion in (await self._exchange(ready)).items():
                    if not (future := self._awaited.pop(ticket)).done():
                        future.set_result(completion)
                if not self._awaited:
                    self._has_work.clear()
        finally:
            for future in self._awaited.values():
                future.cancel()
