"""This module reads a failure of users' code or of a service: whether a server was away, and what to show of it."""

import errno
import logging
import math
import re
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Literal, NamedTuple
from urllib.error import URLError
from urllib.parse import urlsplit

LONGEST_ERROR = 8000  # characters
# `away` says nothing of the sample. `unclear` is the sample's fault only if others are answered meanwhile. `rejected`
# is the sample's fault unless one that was answered before is rejected now.
Cause = Literal["sample", "away", "unclear", "rejected"]
AWAY_STATUSES = (401, 402, 407, 409, 429, 502, 503, *range(520, 524), *range(525, 531))  # 52x and 530 are Cloudflare's
UNCLEAR_STATUSES = (403, 404, 405, 408, 410)  # a firewall's 403 may be for what the sample says
# What providers say of a sample: it is too long (OpenAI, vLLM, Anthropic, Gemini) or filtered (Azure, OpenRouter).
OF_THE_SAMPLE = re.compile(
    r"context_length_exceeded|maximum context length|prompt is too long|input token count|string_above_max_length"
    r"|content_filter|content_policy_violation|flagged_input|requires moderation",
    re.I,
)
# Anthropic and Gemini answer with 400 when the credit or the key is gone.
OF_THE_ACCOUNT = re.compile(r"credit balance|usage limit|billing|quota|api[ _]key|FAILED_PRECONDITION", re.I)
# By name, since users' code may have any client: httpx, requests, urllib3, aiohttp, openai or redis.
CLASS_CAUSES: dict[str, Cause] = {
    "BrokenPipeError": "sample",  # a program that the code ran has ended
    **dict.fromkeys(
        (
            *("ConnectionError", "ConnectError", "ConnectTimeout", "ConnectTimeoutError", "NewConnectionError"),
            *("ClientConnectorError", "ProxyError", "gaierror", "AuthenticationError", "RateLimitError"),
        ),
        "away",
    ),
    **dict.fromkeys(
        (
            *("ConnectionResetError", "IncompleteRead", "TransportError", "ChunkedEncodingError", "RetryError"),
            *("TimeoutError", "Timeout", "ClientConnectionError", "APIConnectionError", "SSLError"),
        ),
        "unclear",
    ),
}
GRPC_CAUSES: dict[str, Cause] = {"UNAVAILABLE": "away", "UNAUTHENTICATED": "away", "DEADLINE_EXCEEDED": "unclear"}
UNREACHABLE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
FIRST_PAUSE_S, LONGEST_PAUSE_S, REMINDER_S = 0.25, 10.0, 60.0
log = logging.getLogger("rota")


def back_off_s(failures: int, retry_after_s: float) -> float:
    """Return the pause before a retry, which doubles with each earlier failure unless the server asks for more."""
    return max(min(FIRST_PAUSE_S * 2.0 ** min(failures, 10), LONGEST_PAUSE_S), retry_after_s)


class OutageReminder:
    """An `OutageReminder` tells the user of an outage once a minute. `setting` names the time limit."""

    def __init__(self, setting: str) -> None:
        self._setting, self._told_at = setting, -math.inf

    def remind(self, what: str, reason: object, left_s: float) -> None:
        if time.monotonic() - self._told_at >= REMINDER_S:
            self._told_at = time.monotonic()
            log.warning("%s. Waiting for up to %.0f s more (%s). %s", what, left_s, self._setting, reason)


class Diagnosis(NamedTuple):
    cause: Cause = "sample"
    retry_after_s: float = 0.0
    status: int = 0  # of HTTP, if the server answered
    address: str = ""  # the server's host, with its port if the URL has one
    has_lost_state: bool = False  # a session or a process has gone, so the call cannot just be made again


class ServiceError(Exception):
    """A reward service or an MCP server has failed, and the caller knows why."""

    def __init__(self, message: str, diagnosis: Diagnosis) -> None:
        super().__init__(message)
        self.diagnosis = diagnosis


def diagnose(error: BaseException) -> Diagnosis:
    """Return what the first error of a network client says, among `error` and the errors that led to it."""
    if isinstance(error, ServiceError):
        return error.diagnosis
    chain = list(_chain(error, set()))
    address = next(filter(None, map(_address, chain)), "")
    for one in chain:
        response = _attribute(one, "response")
        if status := _status(one, response):
            headers = _attribute(response, "headers") or _attribute(one, "headers") or {}
            body = f"{_attribute(response, 'text') or ''} {one}"
            return Diagnosis(cause_of_reply(status, body), retry_after_s(headers), status, address)
        if cause := _cause_of_class(one):
            return Diagnosis(cause, address=address)
    return Diagnosis()


def cause_of_reply(status: int, body: str) -> Cause:
    """Return whose fault an HTTP error is. A body may quote the sample, so its words alone never mean `away`."""
    body = body[:LONGEST_ERROR]
    if status == 429 and "request too large" in body.lower():  # for OpenAI's tokens a minute, however long one waits
        return "unclear"
    if status in AWAY_STATUSES:
        return "away"
    if status == 413 or OF_THE_SAMPLE.search(body):
        return "sample"
    if status in UNCLEAR_STATUSES or not 400 <= status < 500 or OF_THE_ACCOUNT.search(body):
        return "unclear"
    return "rejected"


def retry_after_s(headers: Mapping[str, str]) -> float:
    """Return the pause that a reply asks for: in milliseconds as OpenAI and Azure do, in seconds, or until a date."""
    given = {str(name).lower(): str(value) for name, value in headers.items()}
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            seconds = float(given[name]) * unit_s
            if 0 <= seconds < math.inf:
                return seconds
    with suppress(KeyError, ValueError):
        return max(parsedate_to_datetime(given["retry-after"]).timestamp() - time.time(), 0.0)
    return 0.0


def shortened(text: str, limit: int = LONGEST_ERROR) -> str:
    """Return the start and the end of a long error: a traceback has its frames first, and its message last."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [cut: {len(text) - limit} more characters] {text[-limit // 2 :]}"


def _chain(error: object, seen: set[int]) -> Iterator[BaseException]:
    if not isinstance(error, BaseException) or id(error) in seen:
        return
    seen.add(id(error))
    yield error
    earlier: list[object] = [error.__cause__ if error.__suppress_context__ else error.__context__]
    if isinstance(error, BaseExceptionGroup):
        earlier += error.exceptions
    if isinstance(error, URLError):
        earlier.append(error.reason)
    for one in earlier:
        yield from _chain(one, seen)


def _cause_of_class(error: BaseException) -> Cause | None:
    if isinstance(error, OSError) and error.errno in UNREACHABLE:
        return "away"
    if any(kind.__name__ == "RpcError" for kind in type(error).__mro__):
        return next((cause for status, cause in GRPC_CAUSES.items() if f"StatusCode.{status}" in str(error)), None)
    if type(error).__module__.partition(".")[0] == "tenacity":  # its RetryError stands for any error, unlike requests'
        return None
    return next((CLASS_CAUSES[kind.__name__] for kind in type(error).__mro__ if kind.__name__ in CLASS_CAUSES), None)


def _status(error: BaseException, response: Any) -> int:
    found = [_attribute(error, "status_code"), _attribute(error, "status"), _attribute(response, "status_code")]
    return next((int(status) for status in found if isinstance(status, int) and 300 <= status < 600), 0)


def _address(error: BaseException) -> str:
    url = _attribute(_attribute(error, "request") or _attribute(error, "request_info"), "url")
    for frame, _ in traceback.walk_tb(error.__traceback__):  # urllib's errors do not hold their request
        if frame.f_globals.get("__name__") == "urllib.request":
            url = _attribute(frame.f_locals.get("req"), "full_url") or url
    with suppress(ValueError):
        return urlsplit(str(url or "")).netloc.rpartition("@")[2].lower()
    return ""


def _attribute(owner: object, name: str) -> Any:
    """Return the attribute or None. httpx raises errors of its own for a request or a text that it does not have."""
    with suppress(Exception):
        return getattr(owner, name)
    return None
