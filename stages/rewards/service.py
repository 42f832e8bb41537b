"""A reward from an HTTP service."""

import os
import time
from typing import Any

import httpx

from conf.errors import Refusal
from conf.schema.reward import CallConfig
from stages.chat import Prompt

WORTH_RETRYING = {408, 429, 500, 502, 503, 504}
FIRST_PAUSE_S = 0.25


class Service:
    """Posts `{prompt, response, row}` as JSON, and takes a number or `{"score": number}` back."""

    def __init__(self, url: str, call: CallConfig) -> None:
        try:
            self.url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise Refusal(f"The reward service's url is not valid: {error}.") from None
        if self.url.scheme not in ("http", "https") or not self.url.host:
            raise Refusal("A reward service's url must start with http:// or https:// and a host.")
        self.call = call
        self.headers = {header: _header_value(header, name) for header, name in call.headers_from_env.items()}
        local = self.url.host in ("localhost", "127.0.0.1", "::1")  # a proxy cannot reach these
        self.client = httpx.Client(headers=self.headers, trust_env=not local)

    def __call__(self, prompt: Prompt, response: str, row: dict[str, Any], **fields: Any) -> Any:
        body = {**fields, "prompt": prompt, "response": response, "row": row}
        deadline = time.monotonic() + 0.9 * self.call.timeout_s  # in time to say why, before this process is killed
        for attempt in range(self.call.retries + 1):
            pause = FIRST_PAUSE_S * 2**attempt
            try:
                reply = self.client.post(self.url, json=body, timeout=max(deadline - time.monotonic(), 0.01))
            except httpx.TransportError as error:
                problem = f"{type(error).__name__}: {error}"
            else:
                if reply.is_success:
                    answer = reply.json()
                    return answer["score"] if isinstance(answer, dict) and "score" in answer else answer
                problem = f"HTTP {reply.status_code}: {self._without_secrets(reply.text)[:200]!r}"
                if reply.status_code not in WORTH_RETRYING:
                    break
                if reply.headers.get("Retry-After", "").isdecimal():
                    pause = max(pause, int(reply.headers["Retry-After"]))
            if attempt == self.call.retries or time.monotonic() + pause >= deadline:
                break
            time.sleep(pause)
        raise ConnectionError(f"the service at {self.url.host} failed on try {attempt + 1}: {problem}")

    def _without_secrets(self, text: str) -> str:
        for value in self.headers.values():
            text = text.replace(value.split()[-1], "<redacted>")
        return text


def _header_value(header: str, variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not (value and value.isascii() and value.isprintable()):
        # The variable is not named: a user who put the token itself here would see it printed.
        raise Refusal(
            f"call.headers_from_env.{header} must name an environment variable that holds one line of text.\n"
            "Export that variable here, and wherever the run's workers start."
        )
    return value
