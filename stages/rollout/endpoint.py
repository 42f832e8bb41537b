"""An `AgentEndpoint` is the OpenAI-compatible server through which agents reach the policy. Each rollout has a key."""

import asyncio
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from conf.redaction import Redactor
from stages.chat.grammars import Unconstrainable
from stages.rollout.conversation import AgentMisused, Conversation, LimitReached, Turn
from stages.rollout.openai_format import ChatRequest, NotCarriedOut, completion, events

LARGEST_REQUEST = 2**24  # bytes
LAST_TURN = Turn({"role": "assistant", "content": "[The rollout is at its limit.]"}, "", True, 0, 0)
OTHER_ROUTE = (
    "Rota serves POST /v1/chat/completions. With openai-agents, use OpenAIChatCompletionsModel or call "
    "set_default_openai_api('chat_completions')."
)


def listening_socket(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=4096)


class AgentSession:
    """An `AgentSession` answers one agent's requests, one at a time and in their order."""

    def __init__(self, conversation: Conversation) -> None:
        self.key, self.conversation = f"rota-{secrets.token_hex(24)}", conversation
        self.refusal = ""  # the message of the last refused request
        self.was_misused = False  # whether the last request asked for what Rota does not do
        self.lock = asyncio.Lock()
        self.is_open, self._was_at_a_limit, self._idle_since = True, False, time.monotonic()
        self._last: tuple[ChatRequest, Turn] | None = None

    @property
    def idle_s(self) -> float:
        return 0.0 if self.lock.locked() else time.monotonic() - self._idle_since

    async def reply(self, request: ChatRequest, is_retry: bool) -> Turn:
        """Return the next turn. A refused request counts as idle time, so repeating it meets the time limit."""
        async with self.lock:
            if not self.is_open:
                raise LimitReached("The rollout has ended.")
            if is_retry and self._last and self._last[0] == request:  # the client had stopped waiting for this turn
                return self._last[1]
            idle_s = time.monotonic() - self._idle_since
            self._last = request, await self._next_turn(request)
            self.conversation.trajectory.tool_seconds += idle_s
            self.conversation.trajectory.tool_calls += len(self._last[1].message.get("tool_calls", ()))
            self._idle_since = time.monotonic()
            return self._last[1]

    async def _next_turn(self, request: ChatRequest) -> Turn:
        """Sample a turn. At a limit, first give one with no call, so that the agent ends and gives its reward."""
        try:
            return await self.conversation.reply(request.as_messages(), request.options())
        except LimitReached:
            if self._was_at_a_limit or not self.conversation.trajectory.turns:
                raise
            self._was_at_a_limit = True
            return LAST_TURN

    def count_idle_time(self) -> None:
        self.conversation.trajectory.tool_seconds += time.monotonic() - self._idle_since


class AgentEndpoint:
    def __init__(self, host: str, redactor: Redactor) -> None:
        self._socket, self._redactor = listening_socket(host), redactor
        self._sessions: dict[str, AgentSession] = {}
        self.base_url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}/v1"
        self._failure: Exception | None = None

    async def serve(self) -> None:
        """Answer requests until the task is cancelled."""
        routes = [Route("/{path:path}", self._handle, methods=["GET", "POST"])]
        settings = uvicorn.Config(Starlette(routes=routes), log_config=None, lifespan="off", timeout_keep_alive=3600)
        server = uvicorn.Server(settings)
        serving = asyncio.create_task(server.serve([self._socket]))
        try:
            await asyncio.shield(serving)
        finally:
            server.should_exit = server.force_exit = True
            await asyncio.wait([serving])
            self._socket.close()

    def raise_if_failed(self) -> None:
        """Raise a fault that ends the run, so that it is not taken for the failure of one rollout."""
        if self._failure:
            raise self._failure

    @asynccontextmanager
    async def session(self, conversation: Conversation) -> AsyncIterator[AgentSession]:
        session = AgentSession(conversation)
        self._sessions[session.key] = session
        try:
            yield session
        except Exception:
            await self._end(session)
            raise
        await self._end(session)

    async def _end(self, session: AgentSession) -> None:
        del self._sessions[session.key]
        session.is_open = False
        async with session.lock:  # a turn that the agent did not wait for is recorded first
            session.count_idle_time()

    async def _handle(self, request: Request) -> Response:
        session = self._sessions.get(request.headers.get("authorization", "").removeprefix("Bearer "))
        if not session:
            return _error(401, "This key is of no rollout in progress.", "invalid_api_key")
        if request.url.path == "/v1/models":
            model = {"id": "policy", "object": "model", "created": 0, "owned_by": "rota"}
            return JSONResponse({"object": "list", "data": [model]})
        status, code = 400, "invalid_request"
        session.was_misused = False
        try:
            if request.url.path == "/v1/chat/completions":
                return await self._chat(session, request)
            status, session.refusal, session.was_misused = 404, OTHER_ROUTE, True
        except NotCarriedOut as field:
            code, session.refusal, session.was_misused = "unsupported_parameter", str(field), True
        except Unconstrainable as cause:
            session.refusal = f"Rota cannot force the request's `response_format` or `tool_choice`: {cause}."
            code, session.was_misused = "unsupported_parameter", True
        except LimitReached as limit:
            code, session.refusal = "context_length_exceeded", str(limit)
        except ValidationError as invalid:
            first = max(invalid.errors(), key=lambda error: len(error["loc"]))
            session.refusal = f"The request's {'.'.join(map(str, first['loc']))} is not valid: {first['msg']}."
            session.was_misused = first["loc"][:1] != ("messages",)  # the messages may hold what the policy wrote
        except (ValueError, RecursionError, ClientDisconnect) as error:
            session.refusal = f"The request cannot be answered: {error}."
        except asyncio.CancelledError:
            status, session.refusal = 503, "The run is ending."
        except Exception as error:
            self._failure = self._failure or error
            is_misuse = isinstance(error, AgentMisused)
            status, session.refusal = (400, str(error)) if is_misuse else (500, "The run has failed.")
        return _error(status, session.refusal, code)

    async def _chat(self, session: AgentSession, request: Request) -> Response:
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > LARGEST_REQUEST:
                raise ValueError(f"it has over {LARGEST_REQUEST:,} bytes")
        # An agent's library tells the policy of a tool's exception, and all that the policy reads is stored.
        chat = ChatRequest.model_validate(self._redactor.scrub(json.loads(body)))
        chat.require_known_fields(session.conversation.rules.sampling)
        if unread := await session.conversation.unread_by_the_template(list(chat.chat_template_kwargs or ())):
            field = f"chat_template_kwargs.{unread[0][:40]}"
            raise NotCarriedOut(f"The chat template does not read the request's `{field}`.")
        turn = await session.reply(chat, is_retry=request.headers.get("x-stainless-retry-count", "0") != "0")
        if chat.stream:
            return Response("".join(events(chat, turn)), media_type="text/event-stream")
        return Response(json.dumps(completion(chat, turn)), media_type="application/json")


def _error(status: int, message: str, code: str) -> Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return Response(json.dumps({"error": error}), status, media_type="application/json")
