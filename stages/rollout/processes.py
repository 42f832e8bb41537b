"""`UserCode` and `UserProcess` are the driver's handles on a rollout's code. `user/serve.py` is the other end."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import redactor_for, redactor_for_the_policy
from stages.processes.failures import Diagnosis
from stages.processes.local import CappedStderr, ForkingRunner, append_to_log
from stages.processes.remote import Node
from stages.processes.session import Job, MakeRunner, Runner, Session, SessionEnded
from stages.rollout.room import Cost, is_only_local, room_for
from stages.rollout.seats import Load, Place, Places

GRACE_S = 3.0  # for a call that has passed its limit to end by itself
SETTLING_S = 0.25  # for a runner to notice that a session's host has gone
NOT_STARTED = Diagnosis("away", has_lost_state=True)


class UserCodeFailed(Exception):
    """A call of the user's code has failed. The policy reads `summary`, and `is_fatal` means the process is gone."""

    def __init__(
        self, message: str, summary: str | None = None, is_fatal: bool = False, trouble: Diagnosis | None = None
    ) -> None:
        super().__init__(message)
        self.summary, self.is_fatal, self.trouble = message if summary is None else summary, is_fatal, trouble


@dataclass(frozen=True)
class Described:
    """`tools_of` and `methods_of` are keyed by the environment's name: "" unless `rollout.environment` is a dict."""

    tools_of: dict[str, list[dict[str, Any]]]  # the JSON schemas of all that the policy may call
    methods_of: dict[str, list[str]]  # the names of the tools that are the environment's methods
    servers: dict[str, str]  # from each tool of an MCP server to that server
    style: str | None  # the environment's: `trl` or `gym`
    has_reward: bool  # whether the environment or the agent may give one
    why_imported: str  # why each rollout imports the code anew, or "" if it is forked after the import
    own_bytes: int  # the memory that a rollout's process shares with no other

    @property
    def tools(self) -> list[dict[str, Any]]:
        return list({tool["function"]["name"]: tool for tools in self.tools_of.values() for tool in tools}.values())

    def environment_of(self, row: dict[str, Any]) -> Any:
        return "" if "" in self.tools_of else row.get("environment")


class UserCode:
    """`UserCode` loads the code that `rollout` names, and raises `Refusal` if that code cannot work."""

    def __init__(self, config: Config, make_runner: MakeRunner | None = None) -> None:
        self.config, self.settings, self.start_timeout_s = config, config.rollout, config.runtime.start_timeout_s
        self.for_the_policy = redactor_for_the_policy(config)
        self.described = Described({"": []}, {"": []}, {}, None, False, "", 0)
        self.log: Path | None = None  # for what the code prints. With none, that goes to standard error
        self.openings: dict[int, int] = {}  # the hash of the text from `reset`, by the group's seed
        self.may_repeat_a_problem = True  # until the first groups' openings have been compared
        self.failed_groups = 0  # in a row, all of whose rollouts have failed
        self.controls: dict[str, Any] = {}  # for each part of the code, a finished task in which it has worked
        self._stderr = CappedStderr("The code of `rollout`")
        make_runner = make_runner or partial(ForkingRunner, timeout_s=self.start_timeout_s)
        self.runner = make_runner(self.job_for(config), self.print)
        with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread has a running loop
            try:
                self.described = thread.submit(asyncio.run, self.describe(self.runner)).result()
            except BaseException:
                self.close()
                raise
        self.use(Node("", "", len(os.sched_getaffinity(0)), psutil.virtual_memory().available), Load())

    def job_for(self, config: Config) -> Job:
        """Return the job that loads the code. `config` may name copies of its files."""
        secrets = redactor_for(self.config).secrets, self.for_the_policy.secrets
        arguments = config.rollout, config.sandbox, config.runtime.seed % 2**31, *secrets
        return Job("stages.rollout.user.serve:RolloutServer", arguments)

    def use(self, node: Node, load: Load) -> None:
        """Give the rollouts the room that `load` leaves on `node`, which is this machine."""
        self._load = load
        self.places = Places(self.place(node, self.runner), load)

    def place(self, node: Node, runner: Runner, described: Described | None = None) -> Place:
        described, spare = described or self.described, self._load.spare_bytes(node)
        if not described.why_imported:
            return Place(node, runner, room_for(self.config, Cost.of(self.config), node.cores, spare))
        # Copies of the code get half of the memory, since they were measured before they did any work.
        cost = Cost.of(self.config, described.own_bytes)
        return Place(node, runner, room_for(self.config, cost, node.cores, spare and spare / 2))

    def close(self) -> None:
        self.runner.close()

    def print(self, printed: bytes) -> None:
        if self.log:
            append_to_log(self.log, printed)
        else:
            self._stderr.write(printed)

    async def describe(self, runner: Runner) -> Described:
        try:
            async with UserProcess(self, 0, runner) as process, asyncio.timeout(self.start_timeout_s):
                return Described(**await process.call("describe", timed=False))
        except UserCodeFailed as failure:
            raise Refusal(str(failure)) from None
        except TimeoutError:
            limit = f"{self.start_timeout_s:g} s (runtime.start_timeout_s)"
            raise Refusal(f"The tools, environment or agent of `rollout` did not load in {limit}.") from None


class UserProcess:
    """A `UserProcess` opens its session at the first call, and again after that session was killed."""

    def __init__(self, code: UserCode, seed: int, runner: Runner, takes_images: bool = False) -> None:
        self._code, self._seed, self._runner, self._takes_images = code, seed, runner, takes_images
        self._session: Session | None = None

    async def __aenter__(self) -> "UserProcess":
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._session or self._session.is_closed:
            return
        with closing(self._session), suppress(UserCodeFailed):
            if not kind:
                await self.call("close")
                self._session.close(gently=True)

    async def start(self) -> None:
        """Open the session, unless it is open. The policy has no part in that, so a failure is an outage."""
        if self._session and not self._session.is_closed:
            return
        limit_s = self._code.start_timeout_s
        limit = f"{limit_s:g} s for loading (runtime.start_timeout_s)"
        try:
            self._session = self._runner.open()
            await self._exchange("start", (self._seed, self._code.described.style, self._takes_images), limit_s, limit)
        except (OSError, UserCodeFailed) as error:
            if self._session:
                self._session.close()
            raise UserCodeFailed(str(error), is_fatal=True, trouble=NOT_STARTED) from None

    async def url_for(self, url: str) -> str:
        """Return the URL at which the process reaches the driver's `url`. On another node, that may be a tunnel's."""
        await self.start()
        assert self._session
        parts = urlsplit(url)
        if not (parts.hostname and parts.port and is_only_local(parts.hostname)):
            return url
        try:
            host, port = await self._session.address_of(parts.hostname, parts.port)
        except OSError as error:
            raise UserCodeFailed(str(error), is_fatal=True, trouble=NOT_STARTED) from None
        return parts._replace(netloc=f"[{host}]:{port}" if ":" in host else f"{host}:{port}").geturl()

    async def call(self, method: str, *arguments: Any, timed: bool = True) -> Any:
        """Call a method of `user.serve.Program`."""
        await self.start()
        limit_s = self._code.settings.timeout_s
        return await self._exchange(method, arguments, limit_s + GRACE_S if timed else None, f"{limit_s:g} s")

    async def _exchange(self, method: str, arguments: tuple[Any, ...], timeout_s: float | None, limit: str) -> Any:
        assert self._session
        try:
            reply = await self._session.call_async((method, arguments), timeout_s)
        except TimeoutError:
            raise UserCodeFailed(f"The call passed its limit of {limit}, and was killed.", is_fatal=True) from None
        except SessionEnded:
            await asyncio.sleep(SETTLING_S)
            trouble = NOT_STARTED if self._session.was_lost() else None
            raise UserCodeFailed("The process that ran the call has crashed.", is_fatal=True, trouble=trouble) from None
        if "error" in reply:
            trouble = Diagnosis(*reply["trouble"]) if reply["trouble"] else None
            raise UserCodeFailed(reply["error"], reply["summary"], trouble=trouble)
        return reply["value"]
