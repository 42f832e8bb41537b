"""Tells a reward that cannot be reached from one that fails on a sample. Only the second gives NaN."""

from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.error import URLError

# `away` and `denied` say nothing of the sample. `unclear` is the sample's fault only if others are answered meanwhile.
Cause = Literal["sample", "away", "unclear", "denied"]
STATUS_CAUSES: dict[int, Cause] = {
    401: "denied",
    **dict.fromkeys((429, 503, 529), "away"),
    **dict.fromkeys((404, 408, 500, 502, 504), "unclear"),
}
# By name, since a function may use any client: httpx, requests, urllib3, aiohttp, openai or redis.
CLASS_CAUSES: dict[str, Cause] = {
    "BrokenPipeError": "sample",  # a program that the function ran has ended
    **dict.fromkeys(
        (
            *("ConnectionError", "ConnectError", "ConnectTimeout", "ConnectTimeoutError", "NewConnectionError"),
            *("ClientConnectorError", "ProxyError", "gaierror"),
        ),
        "away",
    ),
    **dict.fromkeys(
        (
            *("ConnectionResetError", "IncompleteRead", "TransportError", "ChunkedEncodingError"),
            *("TimeoutError", "Timeout", "ClientConnectionError", "APIConnectionError"),
        ),
        "unclear",
    ),
}
Answers = dict[str, Any]  # each `Answer.stored()`, by its sample's key


class ServiceError(Exception):
    def __init__(self, message: str, cause: Cause, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.cause, self.retry_after_s = cause, retry_after_s


@dataclass
class Outage:
    """What a chunk gives in place of an outcome, when a reward was not reached for some of its samples."""

    reason: str
    answers: Answers = field(default_factory=dict)  # of its other samples, which need not be asked for again
    retry_after_s: float = 0.0
    denied: bool = False  # waiting would not help


def cause_of(error: BaseException) -> Cause:
    """Follows `raise ... from`, and otherwise goes by the most specific class that it knows."""
    if isinstance(error, ServiceError):
        return error.cause
    if isinstance(status := _http_status(error), int):
        return STATUS_CAUSES.get(status, "sample")
    if isinstance(error, URLError) and isinstance(error.reason, BaseException):
        return cause_of(error.reason)
    known = (CLASS_CAUSES[kind.__name__] for kind in type(error).__mro__ if kind.__name__ in CLASS_CAUSES)
    cause = next(known, None)
    return cause or (cause_of(error.__cause__) if error.__cause__ else "sample")


def _http_status(error: BaseException) -> object:
    own = getattr(error, "status_code", None) or getattr(error, "status", None)
    return own or getattr(getattr(error, "response", None), "status_code", None)
