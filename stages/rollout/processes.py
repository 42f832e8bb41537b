"""The driver's handles on the processes that hold the user's code. `user/serve.py` is their other end.

One process imports the code, and forks a child for each rollout. So a child is cheap, and can be killed alone.
"""

import asyncio
import json
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import redactor_for, redactor_for_the_policy
from stages.processes.managed import ManagedProcess

GRACE_S = 3.0  # for a call that has passed its limit to end by itself
LONGEST_REPLY = 2**27  # bytes


class UserCodeFailed(Exception):
    """`summary` is for the model. A failure is fatal if the process has gone, with all that it held."""

    def __init__(self, message: str, summary: str | None = None, is_fatal: bool = False) -> None:
        super().__init__(message)
        self.summary, self.is_fatal = message if summary is None else summary, is_fatal


@dataclass(frozen=True)
class Described:
    tools: list[dict[str, Any]]  # the JSON schemas of all that the policy may call
    methods: list[str]  # those of them that are the environment's
    servers: dict[str, str]  # from each tool of an MCP server to that server
    style: str | None  # the environment's
    has_reward: bool  # whether the environment or the agent may give one


class UserCode:
    """Raises `Refusal` for code that cannot be loaded or does not suit its setting."""

    def __init__(self, config: Config) -> None:
        self.settings, self.start_timeout_s = config.rollout, config.runtime.start_timeout_s
        self.for_the_policy = redactor_for_the_policy(config)
        self._secrets = redactor_for(config).secrets
        self.warned: set[str] = set()
        self.described = Described([], [], {}, None, False)
        self._lock = threading.Lock()
        self._start()
        with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread has a running loop
            try:
                self.described = thread.submit(asyncio.run, self._describe()).result()
            except BaseException:
                self.close()
                raise

    def fork(self) -> socket.socket:
        """Gives the connection to a new child."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self._process.exit_status() is not None:
                self.close()
                self._start()
            socket.send_fds(self._control, [b"f"], [theirs.fileno()])
        return ours

    def close(self) -> None:
        self._process.kill()
        self._control.close()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        self._control.settimeout(self.start_timeout_s)
        environment = {
            # With an OPENAI_API_KEY at hand, openai-agents would upload each rollout to OpenAI as a trace.
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            # These are not arguments, since a command line is public.
            "ROTA_ROLLOUT": json.dumps(asdict(self.settings)),
            "ROTA_REDACT": json.dumps([self._secrets, self.for_the_policy.secrets]),
        }
        command = [sys.executable, "-P", "-u", "-m", "stages.rollout.user.serve", str(theirs.fileno())]
        with theirs:
            self._process = ManagedProcess(command, environment, [theirs.fileno()])

    async def _describe(self) -> Described:
        try:
            async with UserProcess(self, 0, None) as process, asyncio.timeout(self.start_timeout_s):
                return Described(**await process.call("describe", timed=False))
        except UserCodeFailed as failure:
            raise Refusal(str(failure)) from None
        except TimeoutError:
            limit = f"{self.start_timeout_s:g} s (runtime.start_timeout_s)"
            raise Refusal(f"The tools, environment or agent of `rollout` did not load in {limit}.") from None


class UserProcess:
    """It starts at its first call, and again after it was killed."""

    def __init__(self, code: UserCode, seed: int, log: Path | None) -> None:
        self._code, self._seed, self._log = code, seed, log
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._process: psutil.Process | None = None

    async def __aenter__(self) -> "UserProcess":
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._streams and not kind:
            with suppress(UserCodeFailed):
                await self.call("close")
                self._process = None  # it ends itself, with what it has started
        self._kill()

    async def start(self) -> None:
        if self._streams:
            return
        self._streams = await asyncio.open_unix_connection(sock=self._code.fork(), limit=LONGEST_REPLY)
        arguments = (self._seed, self._log and str(self._log), asdict(self._code.described))
        limit_s = self._code.start_timeout_s
        pid = await self._exchange("start", arguments, limit_s, f"{limit_s:g} s for loading (runtime.start_timeout_s)")
        with suppress(psutil.Error):
            self._process = psutil.Process(pid)

    async def call(self, method: str, *arguments: Any, timed: bool = True) -> Any:
        """A method of `user.program.Program`."""
        await self.start()
        limit_s = self._code.settings.timeout_s
        return await self._exchange(method, arguments, limit_s + GRACE_S if timed else None, f"{limit_s:g} s")

    async def _exchange(self, method: str, arguments: tuple[Any, ...], timeout_s: float | None, limit: str) -> Any:
        assert self._streams
        reader, writer = self._streams
        try:
            async with asyncio.timeout(timeout_s):
                writer.write(json.dumps([method, arguments]).encode() + b"\n")
                reply = json.loads(await reader.readline())
        except TimeoutError:
            self._kill()
            raise UserCodeFailed(f"The call passed its limit of {limit}, and was killed.", is_fatal=True) from None
        except (ValueError, OSError):
            self._kill()
            raise UserCodeFailed("The process that ran the call has crashed.", is_fatal=True) from None
        except asyncio.CancelledError:
            self._kill()
            raise
        if "error" in reply:
            raise UserCodeFailed(reply["error"], reply["summary"])
        return reply["value"]

    def _kill(self) -> None:
        if self._process:
            descendants = []
            with suppress(psutil.Error):
                descendants = self._process.children(recursive=True)
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)  # the group outlives a leader that has crashed
            for descendant in descendants:  # it may have left the group
                with suppress(psutil.Error):
                    descendant.kill()
        if self._streams:
            self._streams[1].transport.abort()
        self._streams = self._process = None
