"""`FollowingPages` makes a run's page in Prefect's UI keep up with the run."""

from pathlib import Path

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

SCRIPT = b"<script>%s</script>" % Path(__file__).with_suffix(".js").read_bytes()
PLAIN_AND_WHOLE = (b"accept-encoding", b"if-none-match", b"if-modified-since", b"range")  # without these headers


class FollowingPages:
    """This middleware adds `SCRIPT` to each page of HTML that a browser opens."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "GET" or "text/html" not in Headers(scope=scope).get("accept", ""):
            return await self._app(scope, receive, send)
        is_a_page = False

        async def sending(message: Message) -> None:
            nonlocal is_a_page
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                is_a_page = headers.get("content-type", "").startswith("text/html")
                if is_a_page:
                    del headers["content-length"]
            elif is_a_page and not message.get("more_body"):
                message["body"] = message.get("body", b"") + SCRIPT
            await send(message)

        kept = [(name, value) for name, value in scope["headers"] if name not in PLAIN_AND_WHOLE]
        await self._app({**scope, "headers": kept}, receive, sending)
