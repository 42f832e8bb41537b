"""One rollout's session with an MCP server."""

import os
import sys
from contextlib import ExitStack
from functools import partial
from threading import Thread
from typing import Any, TextIO

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

LAST_WORDS_S = 1


class McpServer:
    """The client is async and must end in the task that began it, so it has a thread until `stack` is closed."""

    def __init__(self, settings: dict[str, Any], stack: ExitStack) -> None:
        self._portal = portal = stack.enter_context(start_blocking_portal())
        server: Any
        if "url" in settings:
            http = create_mcp_http_client(headers=settings.get("headers"))
            server = streamable_http_client(settings["url"], http_client=http)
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
            if not (cursor := page.next_cursor):
                return schemas

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        result = self._portal.call(self._client.call_tool, name, arguments)
        text = "\n".join(map(_text_of, result.content))
        if result.is_error:
            raise RuntimeError(text)
        return text or str(result.structured_content or "")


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


def _text_of(part: Any) -> str:
    """A resource has its text or its address. An image is only named."""
    content = getattr(part, "resource", part)
    return str(content.text if hasattr(content, "text") else f"[{getattr(content, 'uri', part.type)}]")
