"""A rollout's requests reach the generator through its `TokenBudget`, and then its replica's `RequestQueue`."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import count

from stages.engines.requests import Completion, Request

Exchange = Callable[[dict[int, Request]], Awaitable[dict[int, Completion]]]


class RequestQueue:
    """The queue keeps one call in flight, which hands a replica the new requests and brings back those that ended."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._tickets = exchange, count()
        self._ready: dict[int, Request] = {}
        self._awaited: dict[int, asyncio.Future[Completion]] = {}
        self._has_work = asyncio.Event()

    async def complete(self, request: Request) -> Completion:
        ticket = next(self._tickets)
        self._ready[ticket] = request
        self._awaited[ticket] = asyncio.get_running_loop().create_future()
        self._has_work.set()
        return await self._awaited[ticket]

    async def serve(self) -> None:
        """Exchange requests until the task is cancelled, or the replica is lost."""
        try:
            while await self._has_work.wait():
                ready, self._ready = self._ready, {}
                for ticket, completion in (await self._exchange(ready)).items():
                    future = self._awaited.pop(ticket)
                    if not future.done():
                        future.set_result(completion)
                if not self._awaited:
                    self._has_work.clear()
        finally:
            for future in self._awaited.values():
                future.cancel()


class TokenBudget:
    """A `TokenBudget` pauses a rollout, also within a turn, once it has sampled its tokens of a round."""

    def __init__(self, queue: RequestQueue, tokens: float) -> None:
        self.is_spent, self._is_renewed = asyncio.Event(), asyncio.Event()
        self.renew(queue, tokens)

    def renew(self, queue: RequestQueue, tokens: float) -> None:
        self.queue, self.left = queue, tokens
        self.is_spent.clear()
        self._is_renewed.set()

    async def complete(self, request: Request) -> Completion:
        """Complete `request` in as many rounds as that takes. A request with a grammar is never cut."""
        parts: list[Completion] = []
        while True:
            if self.left <= 0:
                self._is_renewed.clear()
                self.is_spent.set()
                await self._is_renewed.wait()
            most = int(min(request.max_tokens, math.inf if request.grammar else self.left))
            parts.append(part := await self.queue.complete(replace(request, max_tokens=most)))
            self.left -= len(part.ids)
            if part.stopped or len(part.ids) < most or most == request.max_tokens:
                return Completion.joined(parts)
            request = request.after(part.ids)
