"""These guards decide whom Rota's web servers answer: only their own pages, and only with the password."""

import base64
import ipaddress
import os
import re
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, urlsplit

from filelock import FileLock
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from conf.errors import Refusal

HOST_NAME = re.compile(r"([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:]+\])(:[0-9]+)?")
# A foreign page could otherwise show the logged-in UI in a frame, and have its user click on it.
NO_FRAMING = ("Content-Security-Policy", "frame-ancestors 'self'")
# Prefect's UI keeps its login under `prefect-password`, so a page of the same server needs no second one.
LOGIN_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark"><title>Log in to Rota</title>
<body style="font: 16px system-ui, sans-serif; max-width: 30em; margin: 4em auto; padding: 0 1em">
<form hidden>
<p><label for="password">Password</label>. The command that started this server says where it is.</p>
<p><input id="password" type="password" autocomplete="current-password" required> <button>Log in</button></p>
<p role="alert"></p>
</form>
<script>
const form = document.forms[0];
const refused = async (headers) => (await fetch(location.href, {headers, cache: "no-store"})).status === 401;
async function logIn(encoded) {
  if (await refused({Authorization: `Basic ${encoded}`})) return "That is not the password.";
  if (await refused({})) return "This browser does not keep the login. Allow cookies for this address.";
  location.reload();
  return "";
}
form.onsubmit = async (event) => {
  event.preventDefault();
  const bytes = new TextEncoder().encode(form.password.value.trim());
  form.querySelector("[role=alert]").textContent = await logIn(btoa(String.fromCharCode(...bytes)));
};
(async () => {
  try {
    const known = localStorage.getItem("prefect-password");
    if (known && !(await logIn(known))) return;
  } catch {}
  form.hidden = false;
})();
</script></body></html>
"""


class OwnPagesOnly:
    """This middleware rejects a foreign `Host` and whatever a foreign page asks, and forbids foreign frames.

    `host` is what the server listens on. `allowed` are its further names, as `NAME` or `NAME:PORT`, such as a proxy's.
    """

    def __init__(self, app: ASGIApp, host: str, allowed: Sequence[str] = ()) -> None:
        self._app = app
        self._allowed = {name.lower() for name in allowed}
        self._names = {"localhost", host.lower(), *map(_without_port, self._allowed)}
        self._is_on_a_network = not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
        if self._is_on_a_network:
            self._names |= {socket.gethostname().lower(), socket.getfqdn().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = None if scope["type"] == "lifespan" else self._objection(Headers(scope=scope))
        if objection is None:
            await self._app(scope, receive, _with_header(send, *NO_FRAMING))
        else:
            await _refuse(PlainTextResponse(objection, status_code=403), scope, receive, send)

    def _objection(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_own(_without_port(host)):
            return "This server does not go by that name. To give it one, start it with --allow-host NAME"
        # The port is compared with the request's, not with the socket's, since a tunnel has a port of its own.
        if origin is not None and origin.lower().partition("://")[2] not in {host, *self._allowed}:
            return "This server answers only its own pages. Behind a proxy, start it with --allow-host NAME"
        return None

    def _is_own(self, name: str) -> bool:
        """Return whether `name` is this server's. A foreign site can point its name here, but not use our address."""
        try:
            return ipaddress.ip_address(name).is_loopback or self._is_on_a_network
        except ValueError:
            return bool(name) and name in self._names


class PasswordRequired:
    """This middleware wants `password` by HTTP Basic, and gives a browser a login page and then a cookie.

    A browser sends a cookie to every port of a host. So the cookie is not the password, but a random token that opens
    only `app`, and only until this process ends.
    """

    def __init__(self, app: ASGIApp, password: str) -> None:
        self._app = app
        self._basic = f"Basic {base64.b64encode(password.encode()).decode()}"
        self._token = secrets.token_hex(16)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        port = request.headers.get("host", "").rpartition(":")[2]
        name = f"rota-login-{port if port.isdecimal() else 'default'}"  # two tunnels must not share one
        if _same(request.cookies.get(name, ""), self._token):
            await self._app(scope, receive, send)
        elif _same(request.headers.get("authorization", ""), self._basic):
            cookie = f"{name}={self._token}; Path={quote(scope.get('root_path') or '/')}; HttpOnly; SameSite=Lax"
            await self._app(scope, receive, _with_header(send, "Set-Cookie", cookie))
        else:
            await _refuse(HTMLResponse(LOGIN_PAGE, 401, {"Cache-Control": "no-store"}), scope, receive, send)


def listen(host: str, port: int, allowed: Sequence[str]) -> socket.socket:
    """Return a server's socket, or refuse its `--port` or one of its `--allow-host` names."""
    for name in allowed:
        if not HOST_NAME.fullmatch(name):
            raise Refusal(f"--allow-host is '{name}'. Write NAME or NAME:PORT, as a browser's address bar shows it.")
    try:
        return socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise Refusal(f"Cannot listen on {host}:{port} ({error}). Choose another with --port.") from error


def new_password() -> str:
    """Return a random password in the form `name:password`, which a login page takes as one text."""
    return f"rota:{secrets.token_hex(16)}"


def password_file(home: Path | None = None) -> Path:
    """Return the file that holds the servers' password. `home` is Prefect's, by default as its variable names it."""
    return (home or Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()) / "rota-serve-password"


def stored_password(path: Path) -> str | None:
    """Return the password in `path`, unless another user could have read or written it."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.getuid() or status.st_mode & 0o077:
                return None
            return file.read().strip() or None
    except OSError:
        return None


def keep_password(path: Path) -> str:
    """Return the password in `path`, after making one if there is none. It lasts, so that runs outlive a restart."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", timeout=10):
        password = stored_password(path)
        if password is None:
            password = new_password()
            path.unlink(missing_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                print(password, file=file)
    return password


async def _refuse(response: Response, scope: Scope, receive: Receive, send: Send) -> None:
    refusal = WebSocketClose() if scope["type"] == "websocket" else response
    await refusal(scope, receive, send)


def _with_header(send: Send, name: str, value: str) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message.setdefault("headers", [])
            MutableHeaders(scope=message).append(name, value)
        await send(message)

    return sending


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(), secret.encode())


def _without_port(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
