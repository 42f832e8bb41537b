"""`SandboxFusion` sends each program to a server that speaks that project's `/run_code`."""

from functools import cache
from typing import Any

import httpx

from conf.errors import Refusal
from conf.schema.sandbox import SandboxConfig
from stages.processes.failures import cause_of_reply, retry_after_s
from stages.sandbox.base import MB, Limit, Result, Sandbox, SandboxAway, program_environment

QUEUE_S = 60.0  # what the server may take beyond the program's own time
OWN_PYTHON = "python"  # stands for the interpreter that the server runs code with
BECOME = """import os, sys
command = {command!r}
if command[0] == {own!r}:
    command[0] = sys.executable
os.execvpe(command[0], command, {{**os.environ, **{variables!r}}})
"""


class SandboxFusion(Sandbox):
    keeps_state = False
    ignores = ("image", "args", "read_only", "network", "processes", "disk_mb")  # these are the server's to decide

    @classmethod
    def check(cls, settings: SandboxConfig) -> None:
        if not (settings.url or "").startswith(("http://", "https://")):
            raise Refusal("sandbox.backend=sandbox_fusion needs sandbox.url, such as http://127.0.0.1:8080.")

    @property
    def python(self) -> str:
        return self.settings.python or OWN_PYTHON

    def run(self, command: list[str], stdin: bytes, timeout_s: float) -> Result:
        code = BECOME.format(command=command, own=OWN_PYTHON, variables=program_environment(self.settings))
        request = {"code": code, "language": "python", "stdin": stdin.decode(errors="replace")}
        reply = self._post(request | {"run_timeout": timeout_s, "memory_limit_MB": self.settings.memory_mb}, timeout_s)
        ran = reply.get("run_result")
        if reply.get("status") == "SandboxError" or not isinstance(ran, dict):
            raise SandboxAway(f"the server says: {reply.get('message') or reply!s:.500}", "unclear")
        stdout, stderr = (str(ran.get(name) or "").encode(errors="replace") for name in ("stdout", "stderr"))
        if ran.get("status") == "TimeLimitExceeded":
            return Result(-1, stdout, stderr, "time")
        if ran.get("status") != "Finished" or not isinstance(ran.get("return_code"), int):
            raise SandboxAway(
                f"the server did not run the program: {stderr[-500:].decode(errors='replace')}", "unclear"
            )
        limit: Limit = "output" if len(stdout) + len(stderr) > self.settings.output_mb * MB else ""
        return Result(ran["return_code"], stdout, stderr, limit)

    def _post(self, request: dict[str, Any], timeout_s: float) -> dict[str, Any]:
        url = str(self.settings.url).rstrip("/").removesuffix("/run_code") + "/run_code"
        try:
            response = _client().post(url, json=request, timeout=timeout_s + QUEUE_S)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise SandboxAway(f"sandbox.url cannot be reached: {error}") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise SandboxAway(f"sandbox.url gave no answer: {type(error).__name__}: {error}", "unclear") from None
        try:
            return dict(response.raise_for_status().json())
        except (httpx.HTTPError, ValueError, TypeError):
            is_away = cause_of_reply(response.status_code, "") == "away"
            message = f"sandbox.url answered with HTTP {response.status_code}: {response.text[:300]}"
            raise SandboxAway(message, "away" if is_away else "unclear", retry_after_s(response.headers)) from None


@cache
def _client() -> httpx.Client:
    return httpx.Client()
