"""An `AgentSession` answers one agent's requests, one at a time and in their order."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from stages.rollout.apis.request import AgentRequest
from stages.rollout.apis.responses import StoredResponses
from stages.rollout.conversation import Conversation, LimitReached, Turn, Watcher

LAST_TURN = Turn({"role": "assistant", "content": "[The rollout is at its limit.]"}, "", True, 0, 0)


class Client(NamedTuple):
    """A `Client` is what the endpoint knows of whoever waits for a turn."""

    is_retrying: bool
    has_left: Callable[[], Awaitable[bool]]


class AgentSession:
    def __init__(self, conversation: Conversation) -> None:
        self.key, self.conversation = f"rota-{secrets.token_hex(24)}", conversation
        self.refusal = ""  # the message of the last refused request
        self.was_misused = False  # whether the last request asked for what Rota does not do
        self.stored = StoredResponses()
        self.lock = asyncio.Lock()
        self.is_open, self._was_at_a_limit, self._idle_since = True, False, time.monotonic()
        self._last: tuple[AgentRequest, Turn] | None = None
        self._was_missed = False  # whether the client of the last turn had left before its end

    @property
    def idle_s(self) -> float:
        return 0.0 if self.lock.locked() else time.monotonic() - self._idle_since

    async def reply(self, request: AgentRequest, client: Client, watcher: Watcher | None = None) -> Turn:
        """Return the next turn, or the last one again to a client that had stopped waiting for it.

        A refused request counts as idle time, so repeating it meets the time limit.
        """
        async with self.lock:
            if not self.is_open:
                raise LimitReached("The rollout has ended.")
            if not (self._last and self._last[0] == request and (client.is_retrying or self._was_missed)):
                idle_s = time.monotonic() - self._idle_since
                self._last = request, await self._next_turn(request, watcher)
                self.conversation.trajectory.tool_seconds += idle_s
                self.conversation.trajectory.tool_calls += len(self._last[1].message.get("tool_calls", ()))
                self._idle_since = time.monotonic()
            self._was_missed = await client.has_left()
            return self._last[1]

    async def _next_turn(self, request: AgentRequest, watcher: Watcher | None) -> Turn:
        """Sample a turn. At a limit, first give one with no call, so that the agent ends and gives its reward."""
        messages = await request.for_the_template(self.conversation)
        try:
            return await self.conversation.reply(messages, request.options, watcher)
        except LimitReached:
            if self._was_at_a_limit or not self.conversation.trajectory.turns:
                raise
            self._was_at_a_limit = True
            return LAST_TURN

    def count_idle_time(self) -> None:
        self.conversation.trajectory.tool_seconds += time.monotonic() - self._idle_since
