"""The driver's handles on the processes that hold the user's code. `user/serve.py` is their other end.

One process forks a child for each rollout. So a child is cheap, and can be killed alone.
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
from stages.processes.output import Output, append_to_log
from stages.rollout.trouble import Trouble

GRACE_S = 3.0  # for a call that has passed its limit to end by itself
SETTLING_S = 0.25  # for the end of the process that forks to be known, if its children end with it
LONGEST_REPLY = 2**27  # bytes
NOT_STARTED = Trouble("away", has_lost_state=True)


class UserCodeFailed(Exception):
    """`summary` is for the model. A failure is fatal if the process has gone, with all that it held."""

    def __init__(
        self, message: str, summary: str | None = None, is_fatal: bool = False, trouble: Trouble | None = None
    ) -> None:
        super().__init__(message)
        self.summary, self.is_fatal, self.trouble = message if summary is None else summary, is_fatal, trouble


@dataclass(frozen=True)
class Described:
    """The first two are by the environment's name, which is "" unless `rollout.environment` is a dict."""

    tools_of: dict[str, list[dict[str, Any]]]  # the JSON schemas of all that the policy may call
    methods_of: dict[str, list[str]]  # those of them that are the environment's
    servers: dict[str, str]  # from each tool of an MCP server to that server
    style: str | None  # the environment's
    has_reward: bool  # whether the environment or the agent may give one
    why_imported: str  # what the code holds that a fork would break, if each rollout must therefore import it
    own_bytes: int  # the memory that a rollout's process shares with no other

    @property
    def tools(self) -> list[dict[str, Any]]:
        return list({tool["function"]["name"]: tool for tools in self.tools_of.values() for tool in tools}.values())

    def environment_of(self, row: dict[str, Any]) -> Any:
        return "" if "" in self.tools_of else row.get("environment")


class UserCode:
    """Raises `Refusal` for code that cannot be loaded or does not suit its setting."""

    def __init__(self, config: Config) -> None:
        self.settings, self.start_timeout_s = config.rollout, config.runtime.start_timeout_s
        self.for_the_policy = redactor_for_the_policy(config)
        self._secrets, self._seed = redactor_for(config).secrets, config.runtime.seed % 2**31
        self.warned: set[str] = set()
        self.described = Described({"": []}, {"": []}, {}, None, False, "", 0)
        self.log: Path | None = None  # for what the code prints. With none, that goes to this process's output
        self.openings: dict[int, int] = {}  # the hash of the text from `reset`, by the group's seed
        self.may_repeat_a_problem = True  # until the first groups' openings have been compared
        self.controls: dict[str, Any] = {}  # for each part of the code, a finished task in which it has worked
        self._output = Output(self._keep)
        self._lock = threading.Lock()
        self._start()
        with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread has a running loop
            try:
                self.described = thread.submit(asyncio.run, self._describe()).result()
            except BaseException:
                self.close()
                raise

    def fork(self) -> tuple[socket.socket, ManagedProcess]:
        """Return the connection to a new child, and the process from which it descends."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self._process.exit_status() is not None:
                self._stop()
                self._start()
            socket.send_fds(self._control, [b"f"], [theirs.fileno(), *([self._output.descriptor] if self.log else [])])
            return ours, self._process

    def most_at_once(self) -> int:
        """Return `rollout.concurrency`, or less if so many imports of the code would take over half the free memory."""
        if not self.described.why_imported:
            return self.settings.concurrency
        processes = 2 if self.described.style and (self.settings.tools or self.settings.mcp_servers) else 1
        fitting = psutil.virtual_memory().available // 2 // (processes * max(self.described.own_bytes, 1))
        return max(min(self.settings.concurrency, fitting), 1)

    def close(self) -> None:
        self._stop()
        self._output.close()

    def _keep(self, printed: bytes) -> None:
        if self.log:
            append_to_log(self.log, printed)

    def _stop(self) -> None:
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
            "ROTA_ROLLOUT": json.dumps([asdict(self.settings), self._seed]),
            "ROTA_REDACT": json.dumps([self._secrets, self.for_the_policy.secrets]),
        }
        command = [sys.executable, "-P", "-u", "-m", "stages.rollout.user.serve", str(theirs.fileno())]
        with theirs:
            self._process = ManagedProcess(command, environment, [theirs.fileno()])

    async def _describe(self) -> Described:
        try:
            async with UserProcess(self, 0) as process, asyncio.timeout(self.start_timeout_s):
                return Described(**await process.call("describe", timed=False))
        except UserCodeFailed as failure:
            raise Refusal(str(failure)) from None
        except TimeoutError:
            limit = f"{self.start_timeout_s:g} s (runtime.start_timeout_s)"
            raise Refusal(f"The tools, environment or agent of `rollout` did not load in {limit}.") from None


class UserProcess:
    """It starts at its first call, and again after it was killed."""

    def __init__(self, code: UserCode, seed: int) -> None:
        self._code, self._seed = code, seed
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
        """The policy has no part in a start, so one that fails is an outage."""
        if self._streams:
            return
        limit_s = self._code.start_timeout_s
        limit = f"{limit_s:g} s for loading (runtime.start_timeout_s)"
        try:
            connection, self._ancestor = self._code.fork()
            self._streams = await asyncio.open_unix_connection(sock=connection, limit=LONGEST_REPLY)
            pid = await self._exchange("start", (self._seed, self._code.described.style), limit_s, limit)
        except (OSError, UserCodeFailed) as error:
            self._kill()
            raise UserCodeFailed(str(error), is_fatal=True, trouble=NOT_STARTED) from None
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
            await asyncio.sleep(SETTLING_S)
            ended_with_all = self._ancestor.exit_status() is not None  # then no call of this rollout has caused it
            trouble = NOT_STARTED if ended_with_all else None
            raise UserCodeFailed("The process that ran the call has crashed.", is_fatal=True, trouble=trouble) from None
        except asyncio.CancelledError:
            self._kill()
            raise
        if "error" in reply:
            trouble = Trouble(*reply["trouble"]) if reply["trouble"] else None
            raise UserCodeFailed(reply["error"], reply["summary"], trouble=trouble)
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
