"""An `AgentEndpoint` serves the policy to agents, in OpenAI's and Anthropic's APIs. Each rollout has a key."""

import asyncio
import json
import re
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from conf.redaction import Redactor, map_texts
from stages.chat.grammars import Unconstrainable
from stages.images.references import without_images
from stages.rollout.agent_session import AgentSession, Client
from stages.rollout.apis.chat_completions import ChatRequest, ChatWriter
from stages.rollout.apis.images import store_images
from stages.rollout.apis.messages import MessagesRequest, MessagesWriter, anthropic_error
from stages.rollout.apis.request import AgentRequest, Json, NotCarriedOut
from stages.rollout.apis.responses import ResponsesRequest, ResponsesWriter
from stages.rollout.apis.writer import ReplyWriter, StreamBroken, openai_error
from stages.rollout.conversation import AgentMisused, Conversation, LimitReached, Progress, Turn

LARGEST_REQUEST = 2**24  # bytes
LARGEST_WITH_IMAGES = 2**27  # each request repeats all the images of its history
VERSION = re.compile(r"\A(/v1)+")  # Anthropic's clients add `/v1` to a base URL that has it already
CHAT, RESPONSES, MESSAGES, COUNT = ROUTES = "/chat/completions", "/responses", "/messages", "/messages/count_tokens"
Sent = ChatRequest | ResponsesRequest | MessagesRequest
FORMS: dict[str, type[Sent]] = {
    CHAT: ChatRequest,
    RESPONSES: ResponsesRequest,
    MESSAGES: MessagesRequest,
    COUNT: MessagesRequest,
}


def listening_socket(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=4096)


class AgentEndpoint:
    def __init__(self, host: str, redactor: Redactor) -> None:
        self._socket, self._redactor = listening_socket(host), redactor
        self._sessions: dict[str, AgentSession] = {}
        self.base_url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}/v1"
        self._failure: Exception | None = None
        self._streamed_turns: set[asyncio.Task[Turn]] = set()  # the event loop does not keep a task alive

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
        route = VERSION.sub("", request.scope["path"])  # `request.url` would depend on the Host header
        error_body = anthropic_error if route.startswith(MESSAGES) else openai_error
        key = request.headers.get("authorization", "").removeprefix("Bearer ")
        session = self._sessions.get(key) or self._sessions.get(request.headers.get("x-api-key", ""))
        if not session:
            return _json(error_body(401, "This key is of no rollout in progress.", "invalid_api_key"), 401)
        if route == "/models":
            model = {"id": "policy", "object": "model", "created": 0, "owned_by": "rota"}
            return _json({"object": "list", "data": [model]})
        if route not in ROUTES or request.method != "POST":
            session.refusal = f"Rota serves POST to {', '.join(f'/v1{one}' for one in ROUTES)}."
            session.was_misused = True
            return _json(error_body(404, session.refusal, "invalid_request"), 404)
        session.was_misused = False
        try:
            return await self._answer(session, route, request)
        except (Exception, asyncio.CancelledError) as error:
            status, code = self._refuse(session, error)
            return _json(error_body(status, session.refusal, code), status)

    def _refuse(self, session: AgentSession, error: BaseException) -> tuple[int, str]:
        """Note in `session` why its request gets no turn, and return the status and OpenAI's code for that."""
        status, code = 400, "invalid_request"
        match error:
            case NotCarriedOut():
                code, session.refusal, session.was_misused = "unsupported_parameter", str(error), True
            case Unconstrainable():
                session.refusal = f"Rota cannot force the request's format or `tool_choice`: {error}."
                code, session.was_misused = "unsupported_parameter", True
            case LimitReached():
                code, session.refusal = "context_length_exceeded", str(error)
            case ValidationError():
                first = max(error.errors(), key=lambda one: len(one["loc"]))
                session.refusal = f"The request's {'.'.join(map(str, first['loc']))} is not valid: {first['msg']}."
                # The history may hold what the policy wrote.
                session.was_misused = first["loc"][:1] not in (("messages",), ("input",))
            case StreamBroken():
                session.refusal = str(error)
            case ValueError() | RecursionError() | ClientDisconnect():
                session.refusal = f"The request cannot be answered: {error}."
            case Exception():
                self._failure = self._failure or error
                is_misuse = isinstance(error, AgentMisused)
                status, session.refusal = (400, str(error)) if is_misuse else (500, "The run has failed.")
            case _:
                status, session.refusal = 503, "The run is ending."
        return status, code

    async def _answer(self, session: AgentSession, route: str, request: Request) -> Response:
        conversation = session.conversation
        largest = LARGEST_WITH_IMAGES if conversation.images.store else LARGEST_REQUEST
        sent = FORMS[route].model_validate(await self._body(request, largest))
        await store_images(sent, conversation.images)
        if route == COUNT:
            assert isinstance(sent, MessagesRequest)
            asked = sent.read(conversation.rules)
            return _json({"input_tokens": await conversation.count_tokens(await asked.for_the_template(conversation))})
        asked, writer = _read(sent, session)
        client = Client(request.headers.get("x-stainless-retry-count", "0") != "0", request.is_disconnected)
        if writer.is_streamed:
            return await self._stream(session, asked, client, writer)
        writer.finish(await session.reply(asked, client))
        return _json(writer.reply)

    async def _body(self, request: Request, largest: int) -> Any:
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > largest:
                raise ValueError(f"it has over {largest:,} bytes")
        # An agent's library tells the policy of a tool's exception, and all that the policy reads is stored.
        return map_texts(without_images, self._redactor.scrub(json.loads(body)))

    async def _stream(
        self, session: AgentSession, asked: AgentRequest, client: Client, writer: ReplyWriter
    ) -> Response:
        """Stream a turn. It is sampled in a task of its own, so it is recorded whole although the client may leave."""
        news: asyncio.Queue[Progress | None] = asyncio.Queue()

        def ended(task: asyncio.Task[Turn]) -> None:
            self._streamed_turns.discard(task)
            if not task.cancelled() and (error := task.exception()):  # with no client left, nobody else would note it
                self._refuse(session, error)
            news.put_nowait(None)

        async def events(progress: Progress | None) -> AsyncIterator[str]:
            while progress:
                yield writer.advance(progress)
                progress = await news.get()
            try:
                last = writer.finish(turn.result())
            except (Exception, asyncio.CancelledError) as error:
                self._refuse(session, error)
                last = writer.failure(session.refusal)
            yield last

        turn = asyncio.create_task(session.reply(asked, client, news.put_nowait))
        self._streamed_turns.add(turn)
        turn.add_done_callback(ended)
        first = await news.get()
        if not first:
            turn.result()  # a request that is refused gets its status, since no stream has begun
        return StreamingResponse(events(first), media_type="text/event-stream")


def _read(sent: Sent, session: AgentSession) -> tuple[AgentRequest, ReplyWriter]:
    rules = session.conversation.rules
    if isinstance(sent, ChatRequest):
        return sent.read(rules), ChatWriter(sent)
    if isinstance(sent, ResponsesRequest):
        return sent.read(rules, session.stored), ResponsesWriter(sent, session.stored)
    sent.require_a_new_turn()
    return sent.read(rules), MessagesWriter(sent)


def _json(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
