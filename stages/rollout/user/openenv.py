"""An OpenEnv server becomes an environment here. Each instance has its own session, over the server's WebSocket."""

import json
import random
import time
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import count
from typing import Any, cast
from urllib.parse import urlsplit

import httpx
import numpy as np
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from conf.errors import Refusal
from conf.schema.rollout import RolloutConfig
from stages.chat import parsed_literal
from stages.chat.reasoning import split_reasoning
from stages.images.files import as_data_url, as_png, is_pil_image
from stages.images.parts import ENCODED_IMAGE
from stages.processes.failures import Cause, Diagnosis, ServiceError, back_off_s, retry_after_s
from stages.rollout.user.results import UNSHOWN, Picture, as_text, in_lines

Json = dict[str, Any]
Shown = str | list[str | Picture]
LARGEST_MESSAGE = 2**26  # bytes
CLOSING_S = 1
PATIENCE = 0.8  # the share of `rollout.timeout_s` after which a silent server counts as away, before the call fails
NO_SESSION = ("FACTORY_ERROR", "SESSION_ERROR")  # the server's codes


class ServerAway(ServiceError):
    """The server gives no session or has lost one, so the rollout starts from its beginning."""

    def __init__(self, what: str, cause: Cause = "away", pause_s: float = 0.0) -> None:
        super().__init__(f"The OpenEnv server {what}", Diagnosis(cause, pause_s, has_lost_state=True))


class ServerFull(ServerAway):
    """The server has as many sessions as it allows."""


class Session:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url, self._timeout_s = "ws" + _at(url, "ws").removeprefix("http"), timeout_s
        self._socket: ClientConnection | None = None

    def ask(self, kind: str, data: Json, is_the_policys: bool = False) -> Json:
        """Return the server's answer. An action of the policy's may be what makes a server hang or die."""
        cause: Cause = "away"
        try:
            socket = self._socket = self._socket or self._connect()
            with suppress(WebSocketException):  # a full server says so and closes, perhaps before this
                socket.send(json.dumps({"type": kind, "data": data}, default=_as_json))
                cause = "unclear" if is_the_policys else "away"
            answer = json.loads(socket.recv(self._timeout_s))
        except InvalidStatus as refused:
            status, pause_s = refused.response.status_code, retry_after_s(refused.response.headers)
            raise ServerAway(f"answers with HTTP {status}.", pause_s=pause_s) from None
        except (OSError, WebSocketException) as error:
            raise ServerAway(f"gives no answer: {type(error).__name__}: {error}", cause) from None
        body: Json = answer["data"]
        if answer["type"] != "error":
            return body
        if body.get("code") == "CAPACITY_REACHED":
            raise ServerFull(f"is full, with {body.get('max_sessions')} sessions. Lower rollout.concurrency to that.")
        if body.get("code") in NO_SESSION:
            raise ServerAway(f"has no session: {body['message']}", cause)
        raise RuntimeError(f"{body['message']} {body.get('errors') or ''}".strip())

    def close(self) -> None:
        """End the session, and wait a moment for the server to free its place for the next rollout."""
        socket, self._socket = self._socket, None
        if socket:
            with closing(socket), suppress(OSError, WebSocketException):
                socket.send(json.dumps({"type": "close"}))
                socket.recv(CLOSING_S)

    def _connect(self) -> ClientConnection:
        # A server that is busy with a step may not answer pings. Its own are answered, also while the policy samples.
        options: Json = {"ping_interval": None, "max_size": LARGEST_MESSAGE, "close_timeout": CLOSING_S}
        return connect(self._url, open_timeout=self._timeout_s, **options).__enter__()


class OpenEnv:
    """A reward may read `observation`, which is the last one with all its fields, and `done`."""

    def __init__(self, session: Session, arguments: Json) -> None:
        self._session, self._arguments = session, arguments
        self.observation: Json = {}
        self.done = False
        self._pictures: list[Picture] = []  # of the last observation, which keeps only a word for each

    def _reset(self, row: Json, form: str = "") -> Shown:
        """Reset with the row's columns, of which the server takes those that it knows. A row may bring its own seed."""
        columns = {name: value for name, value in row.items() if value is not None}
        seed = random.randrange(2**31)  # the generator has the group's seed
        self._note(self._session.ask("reset", {"seed": seed} | self._arguments | columns))
        return self._shown(form)

    def _shown(self, form: str = "") -> Shown:
        """Return the last observation's images, and then its other fields and `form`."""
        fields = {name: value for name, value in self.observation.items() if value != UNSHOWN}
        text = "\n\n".join(filter(None, [_as_text(fields), form]))
        return [*self._pictures, text] if self._pictures else text

    def _act(self, action: Json) -> float:
        return self._note(self._session.ask("step", action, is_the_policys=True))

    def _note(self, answer: Json) -> float:
        pictures = {name: _picture_of(name, value) for name, value in _own_fields(answer["observation"]).items()}
        self._pictures = list(filter(None, pictures.values()))
        self.observation = answer["observation"] | {name: UNSHOWN for name in pictures if pictures[name]}
        self.done = bool(answer.get("done"))
        return float(answer.get("reward") or 0)


class OpenEnvWithSteps(OpenEnv):
    """An `OpenEnvWithSteps` is in Gymnasium's style. A turn is the action's one field, or else its JSON."""

    def __init__(self, session: Session, arguments: Json, action: Json) -> None:
        super().__init__(session, arguments)
        self._fields = _own_fields(action.get("properties", {}))
        self._schema = action | {"properties": self._fields}
        needed = action.get("required") or list(self._fields)
        self._only_field: str | None = needed[0] if len(needed) == 1 else None

    def reset(self, row: Json) -> tuple[Shown, Json]:
        form = "" if self._only_field else f"Reply with only a JSON object of this schema: {json.dumps(self._schema)}"
        return self._reset(row, form), {}

    def step(self, turn: str) -> tuple[Shown, float, bool, bool, Json]:
        reward = self._act(self._action(split_reasoning(turn)[1]))
        return self._shown(), reward, self.done, False, {}

    def close(self) -> None:
        self._session.close()

    def _action(self, text: str) -> Json:
        """Return the action in `text`. One that is not valid fails the rollout, so it never spares a step's penalty."""
        value = parsed_literal(text.strip().removeprefix("```json").strip("`"), allow_nan=False)
        if self._only_field:
            field = self._fields[self._only_field]
            takes_text = any(one.get("type") == "string" for one in field.get("anyOf", [field]))
            return {self._only_field: text if takes_text else value}
        if not isinstance(value, dict):
            raise ValueError(f"The policy's turn is no JSON object, and so no action: {text[:200]!r}")
        return _own_fields(value)


class OpenEnvWithTools(OpenEnv):
    """An `OpenEnvWithTools` is in TRL's style, with the server's MCP tools in the place of methods."""

    _return = 0.0

    def reset(self, **row: Any) -> Shown:
        return self._reset(row)

    def tools(self) -> list[Callable[..., Shown]]:
        """Return a function for each tool, with the tool's description as its `schema`."""
        return list(map(self._function, self._session.ask("step", {"type": "list_tools"})["observation"]["tools"]))

    def get_reward(self) -> float:
        self._session.close()
        return self._return

    def _function(self, tool: Json) -> Callable[..., Shown]:
        def call(**arguments: Any) -> Shown:
            return self._call(tool["name"], arguments)

        call.__name__ = tool["name"]
        described = {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
        cast(Any, call).schema = {"type": "function", "function": described}
        return call

    def _call(self, name: str, arguments: Json) -> Shown:
        if self.done:  # or the last step's reward could be had again
            raise RuntimeError("The episode has ended.")
        self._return += self._act({"type": "call_tool", "tool_name": name, "arguments": arguments})
        if error := self.observation.get("error"):
            if error.get("error_type") == "transport_error":
                raise ServerAway(f"cannot reach its tool: {error['message']}", "unclear")
            raise RuntimeError(error["message"])
        result = self.observation.get("result")
        if result == UNSHOWN and self._pictures:
            return [*self._pictures]
        if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        content = in_lines(list(map(_taken_from, result["content"])))
        if result.get("is_error"):
            raise RuntimeError(as_text(content))
        return content


def environment_at(url: str, limit_s: float, /, **arguments: Any) -> OpenEnv:
    """Return an environment of the kind that the server's actions call for. `arguments` go to its `reset`."""
    try:
        action = httpx.get(_at(url, "schema"), timeout=PATIENCE * limit_s).raise_for_status().json()["action"]
        fields = _own_fields(action.get("properties", {}))
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        raise ServerAway(f"gives no schema of its actions at /schema: {type(error).__name__}: {reason}") from None
    session = Session(url, PATIENCE * limit_s)
    if "tool_name" in fields or not fields:
        return OpenEnvWithTools(session, arguments)
    return OpenEnvWithSteps(session, arguments, action)


def require_server(settings: RolloutConfig) -> None:
    """Refuse a URL at which no OpenEnv server gives a session. One that is only full is waited for."""
    url, deadline = str(settings.environment), time.monotonic() + settings.outage_wait_s
    if settings.environment_style != "auto":
        raise Refusal("An OpenEnv server's actions decide its style, so rollout.environment_style would do nothing.")
    for failures in count():
        try:
            environment_at(url, settings.timeout_s)
            with closing(Session(url, settings.timeout_s)) as session, suppress(RuntimeError):  # it has not been reset
                session.ask("state", {})
            return
        except ServerAway as away:
            if not isinstance(away, ServerFull) or time.monotonic() >= deadline:
                raise Refusal(f"rollout.environment is {url}. {away}") from None
        time.sleep(back_off_s(failures, 0))


def _at(url: str, route: str) -> str:
    parts = urlsplit(url)
    return parts._replace(path=f"{parts.path.rstrip('/')}/{route}").geturl()


def _own_fields(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name != "metadata"}


def _as_json(value: Any) -> str:
    return as_data_url(as_png(value)) if is_pil_image(value) else str(value)


def _picture_of(name: str, value: Any) -> Picture | None:
    """Return the image that a field holds in base64, or that BrowserGym's `screenshot` holds as rows of pixels."""
    if name == "screenshot" and isinstance(value, list) and np.ndim(value[:1]) == 3:
        return Picture(np.array(value, np.uint8))
    return Picture(value) if isinstance(value, str) and ENCODED_IMAGE.match(value) else None


def _taken_from(part: Json) -> str | Picture:
    """Return an MCP part's text or image. The image leaves the part, since the last observation is journalled."""
    name = f"[{part.get('type')}]"
    if part.get("type") == "image":
        return Picture.of_base64(part.pop("data", ""), name)
    return str(part.get("text", name))


def _as_text(observation: Json) -> str:
    """Return what the policy reads of an observation: its one text, or else its JSON. `metadata` may hold answers."""
    fields = {name: value for name, value in _own_fields(observation).items() if value is not None}
    if len(fields) <= 1 and all(isinstance(value, str) for value in fields.values()):
        return "".join(fields.values())
    return json.dumps(fields, ensure_ascii=False)
