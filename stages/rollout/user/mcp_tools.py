"""An `McpServer` is one rollout's connection to an MCP server."""

import base64
import json
import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from threading import Thread
from typing import Any, TextIO

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from stages.processes.failures import Cause, Diagnosis, ServiceError, cause_of_reply, diagnose, retry_after_s
from stages.rollout.user.results import Picture, as_text, in_lines

LAST_WORDS_S = 1


class McpServer:
    """The client is async and must end in the task that began it, so it has a thread until `stack` is closed."""

    def __init__(self, settings: dict[str, Any], stack: ExitStack) -> None:
        self._portal = portal = stack.enter_context(start_blocking_portal())
        self._last_reply: Any = None  # over HTTP. The client's errors leave out its status
        server: Any
        if "url" in settings:
            http = create_mcp_http_client(headers=settings.get("headers"))
            http.event_hooks["response"].append(self._note_reply)
            server = streamable_http_client(settings["url"], http_client=http, keep_open_on_network_error=True)
        else:
            parameters = StdioServerParameters(
                command=settings["command"],
                args=list(map(str, settings.get("args", ()))),
                env={name: str(value) for name, value in settings.get("env", {}).items()},
                cwd=settings.get("cwd"),
            )
            server = stdio_client(parameters, _through_stderr(stack))
        self._client = stack.enter_context(portal.wrap_async_context_manager(Client(server)))

    def schemas(self) -> list[dict[str, Any]]:
        schemas, cursor = [], None
        while True:
            page = self._portal.call(partial(self._client.list_tools, cursor=cursor))
            for tool in page.tools:
                function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
                schemas.append({"type": "function", "function": function})
            cursor = page.next_cursor
            if not cursor:
                return schemas

    def call(self, name: str, arguments: dict[str, Any]) -> str | list[str | Picture]:
        """Return the tool's result. Raise `ServiceError` if the server or the network has failed, and not the tool."""
        self._last_reply = None
        try:
            result = self._portal.call(self._client.call_tool, name, arguments)
        except ConnectionClosedError as error:
            cause: Cause = "away" if diagnose(error).cause == "away" else "unclear"  # the call may have ended it
            raise ServiceError(f"The MCP server is gone: {error}", Diagnosis(cause, has_lost_state=True)) from None
        except MCPError as error:
            self._raise_if_away(error)
            raise RuntimeError(str(error)) from None
        content = _content_of(result)
        if result.is_error:
            raise RuntimeError(as_text(content))
        return content

    async def _note_reply(self, reply: Any) -> None:
        if reply.request.method == "POST":
            self._last_reply = reply

    def _raise_if_away(self, error: MCPError) -> None:
        reply = self._last_reply
        if reply is None:
            return
        is_mcp = reply.headers.get("content-type", "").lower().startswith(("application/json", "text/event-stream"))
        cause = cause_of_reply(reply.status_code, str(error))
        if cause in ("away", "unclear") and not (reply.is_success and is_mcp):
            has_lost_state = reply.status_code == 404  # a server that was started anew no longer knows the session
            trouble = Diagnosis(cause, retry_after_s(reply.headers), has_lost_state=has_lost_state)
            raise ServiceError(f"The MCP server answered with HTTP {reply.status_code}: {error}", trouble) from None


def _through_stderr(stack: ExitStack) -> TextIO:
    """Return a pipe for a server's own log. Its lines go through `sys.stderr`, which takes the secrets out."""
    reading, writing = os.pipe()

    def copy() -> None:
        with open(reading, errors="backslashreplace") as lines:
            sys.stderr.writelines(lines)

    copying = Thread(target=copy, daemon=True)
    copying.start()
    stack.callback(copying.join, LAST_WORDS_S)
    return stack.enter_context(open(writing, "w"))


def _content_of(result: Any) -> str | list[str | Picture]:
    """Return a result's content, and then its structured content as JSON unless the content says the same."""
    texts, structured = list(map(_text_of, result.content)), result.structured_content
    pieces = [_picture_of(part, text) or text for part, text in zip(result.content, texts, strict=True)]
    if structured is not None and not _says_the_same(texts, structured):
        text = json.dumps(structured, ensure_ascii=False)
        for picture in (piece for piece in pieces if isinstance(piece, Picture)):  # the SDK repeats a typed result
            text = text.replace(picture.source.partition(",")[2] or picture.source, picture.name)
        pieces.append(text)
    return in_lines(pieces)


def _picture_of(part: Any, name: str) -> Picture | None:
    """Return the image that a part is, or that it embeds as a resource."""
    content = getattr(part, "resource", part)
    media_type, encoded = getattr(content, "mime_type", None) or "", getattr(content, "blob", None)
    if part.type == "image" or (encoded and media_type.startswith("image/") and not media_type.endswith("xml")):
        return Picture.of_base64(encoded or part.data, name)
    return None


def _says_the_same(texts: list[str], structured: Any) -> bool:
    """Return whether `texts` repeat `structured`. The SDK wraps a plain value in `result`, and splits a list."""
    parsed: list[Any] = list(texts)
    for at, text in enumerate(texts):
        with suppress(ValueError, RecursionError):
            parsed[at] = json.loads(text)
    said = [*texts, *parsed, texts, parsed] if texts else []
    is_wrapped = isinstance(structured, dict) and list(structured) == ["result"]
    return structured in said or (is_wrapped and structured["result"] in said)


def _text_of(part: Any) -> str:
    """Return a part's text. What a text model cannot read, such as an image, is named with its type and address."""
    content = getattr(part, "resource", part)
    if hasattr(content, "text"):
        return str(content.text)
    media_type = getattr(content, "mime_type", None) or ""
    if hasattr(content, "blob") and (media_type.startswith("text/") or media_type.endswith(("json", "xml"))):
        return base64.b64decode(content.blob).decode(errors="replace")
    details = [getattr(content, name, None) for name in ("uri", "name", "description", "mime_type")]
    return f"[{part.type}: {', '.join(str(detail) for detail in details if detail)}]"
