"""A `RolloutServer` runs in a rollout's process. It loads the user's code as a `Program`, and answers `UserProcess`."""

import asyncio
import inspect
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import psutil

from conf.errors import Refusal
from conf.redaction import Redactor, map_texts
from conf.schema.rollout import RolloutConfig
from conf.schema.sandbox import SandboxConfig
from stages.images.references import without_images
from stages.processes.copies import plain_attributes
from stages.processes.failures import Diagnosis, ServiceError, diagnose, shortened
from stages.processes.forking import Imports
from stages.processes.session import Channel
from stages.rollout.user.loading import (
    Loaded,
    load,
    methods_of,
    own_packages,
    require_distinct,
    require_servers,
    schema_of,
    style_of,
)
from stages.rollout.user.results import Reply, as_reply
from stages.rollout.user.row_images import RowImages
from stages.rollout.user.sandboxed import Sandboxed
from stages.rollout.user.seeding import Generators, seeded
from stages.user_code import resolved

LONGEST_OPENING = 2**22  # characters
Code = Callable[[], tuple[Loaded, str]]  # returns the user's code, and why this process had to import it, if it did


class TimeLimit(BaseException):
    """A call has passed its time limit. This is no `Exception`, which the user's code may catch."""


class Program:
    def __init__(
        self, code: Code, settings: RolloutConfig, sandbox: SandboxConfig, redactor: Redactor, for_the_policy: Redactor
    ) -> None:
        self._code, self._settings, self.generators = code, settings, Generators()
        self._redactor, self._for_the_policy = redactor, for_the_policy
        self._stack, self._runner = ExitStack(), asyncio.Runner()
        self._sandboxed = Sandboxed(settings, sandbox, self._stack)
        self._servers: dict[str, Any] = {}
        self._environment: Any = None
        self._return: float | None = None  # the sum of its steps' rewards
        self._images = RowImages()

    def start(self, seed: int, style: str | None, takes_images: bool) -> None:
        self._seed, self._style, self._takes_images = seed % 2**31, style, takes_images
        loaded, self._why_imported = self._code()
        self._loaded = self._sandboxed.added_to(loaded)
        self._tools = {tool.__name__: tool for tool in self._loaded.tools}
        self.generators.seed(self._seed)

    def describe(self) -> dict[str, Any]:
        """Return the fields of `processes.Described`."""
        require_servers(self._settings)
        own_bytes = psutil.Process().memory_full_info().uss
        self._sandboxed.probe()
        made = {name: make(**self._settings.environment_args) for name, make in self._loaded.environments.items()}
        styles = {style_of(environment, self._settings.environment_style) for environment in made.values()}
        if len(styles) > 1:
            raise Refusal("rollout.environment has environments in both styles. Set rollout.environment_style.")
        self._style = next(iter(styles), None)
        served = [(name, tool) for name in self._settings.mcp_servers for tool in self._listed(name)]
        tools, methods = {}, {}
        for name, environment in (made or {"": None}).items():
            own = methods_of(environment) if self._style == "trl" else []
            methods[name] = [method.__name__ for method in own]
            tools[name] = [*map(schema_of, [*self._loaded.tools, *own]), *(tool for _, tool in served)]
            require_distinct([tool["function"]["name"] for tool in tools[name]])
        has_get_reward = any(hasattr(environment, "get_reward") for environment in made.values())
        return {
            "tools_of": map_texts(without_images, self._for_the_policy.scrub(tools)),
            "methods_of": methods,
            "servers": {tool["function"]["name"]: name for name, tool in served},
            "style": self._style,
            "has_reward": bool(self._settings.agent or self._settings.harbor or self._style == "gym" or has_get_reward),
            "why_imported": self._why_imported,
            "own_bytes": own_bytes,
        }

    def receive_images(self, files: dict[str, bytes]) -> None:
        self._images = RowImages(files=files)

    def tool(self, name: str, arguments: dict[str, Any]) -> Reply:
        if name in self._settings.sandboxed_tools:  # the sandbox keeps the time
            return self._result(self._sandboxed.tools()[name](**arguments))
        if name not in self._tools:
            raise ValueError(f"Tool {name} not found.")
        return self._result(self._limited(self._tools[name], **arguments))

    def connect(self, server: str) -> None:
        """Open the session with an MCP server, unless it is open. The policy has no part in that."""
        try:
            self._limited(self._server, server)
        except (Exception, TimeLimit) as error:
            raise ServiceError(_innermost(error), Diagnosis("away")) from error

    def served_tool(self, server: str, name: str, arguments: dict[str, Any]) -> Reply:
        try:
            return self._result(self._limited(self._servers[server].call, name, arguments))
        except TimeLimit as error:
            if "url" not in self._settings.mcp_servers[server]:
                raise
            raise ServiceError(str(error), Diagnosis("unclear")) from None  # others share it, and it may be frozen

    def reset(self, name: str, row: dict[str, Any]) -> Reply | None:
        with seeded(self._seed):
            self._environment = self._limited(self._loaded.environments[name], **self._settings.environment_args)
        self.generators.find(self._environment)
        if self._style == "trl":
            self._tools = {method.__name__: method for method in methods_of(self._environment)}
        return self.reset_again(row)

    def reset_again(self, row: dict[str, Any]) -> Reply | None:
        """Reset the instance. Its random draws are the same each time."""
        row = self._images.for_an_environment(row)
        self.generators.seed(self._seed)
        with seeded(self._seed + 2**31):  # a stream that no constructor has
            if self._style == "gym":
                return self._reset_as_gymnasium(row)
            observation = self._limited(self._environment.reset, **row)
        return None if observation is None else self._opening(observation)

    def step(self, action: str) -> Reply | None:
        """Return the next observation, or None at the end."""
        observation, reward, terminated, truncated, _ = self._limited(self._environment.step, action)
        self._return = (self._return or 0.0) + (as_reward(reward, "The environment's `step`") or 0.0)
        return None if terminated or truncated else self._result(observation)

    def outcome(self) -> tuple[float | None, dict[str, str]]:
        reward = self._return
        if self._style == "trl" and hasattr(self._environment, "get_reward"):
            reward = as_reward(self._limited(self._environment.get_reward), "The environment's `get_reward`")
        return reward, self._limited(plain_attributes, self._environment, self._redactor)

    def agent(self, row: dict[str, Any], base_url: str, api_key: str) -> float | None:
        assert self._loaded.agent
        row = self._images.for_an_agent(row)
        return as_reward(resolved(self._loaded.agent(row, base_url, api_key), self._runner), "The agent")

    def begin_task(self, row: dict[str, Any]) -> float:
        return self._sandboxed.begin_task(row)

    def verdict(self) -> float | None:
        return as_reward(self._sandboxed.verdict(), "The task's verifier")

    def close(self) -> None:
        """Close the sandbox, the MCP sessions and a Gymnasium environment. In TRL's style, `close` would be a tool."""
        with self._stack:
            if self._style == "gym" and hasattr(self._environment, "close"):
                self._limited(self._environment.close)

    def _reset_as_gymnasium(self, row: dict[str, Any]) -> Reply:
        reset = self._environment.reset
        given = {"seed": self._seed, "row": row} | {name: value for name, value in row.items() if value is not None}
        taken = {name: given[name] for name in inspect.signature(reset).parameters if name in given}
        result = self._limited(reset, **taken)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise Refusal(
                f"The environment's `reset` gave {result!r:.200}, where Gymnasium's gives (text, info). "
                "If it is in TRL's style, set rollout.environment_style=trl."
            )
        return self._opening(result[0])

    def _opening(self, observation: Any) -> Reply:
        """Return the observation from `reset`, which is a part of the prompt and so is never cut."""

        def whole(text: str) -> str:
            if len(text) > LONGEST_OPENING:
                size = f"{len(text):,} characters"
                raise Refusal(f"The environment's `reset` gave {size}, and the limit is {LONGEST_OPENING:,}.")
            return self._shown(text)

        return as_reply(observation, self._takes_images, whole)

    def _listed(self, name: str) -> list[dict[str, Any]]:
        try:
            tools: list[dict[str, Any]] = self._server(name).schemas()
        except Exception as error:
            raise Refusal(f"rollout.mcp_servers.{name} did not list its tools: {_innermost(error)}") from None
        if not tools:
            raise Refusal(f"rollout.mcp_servers.{name} has no tools.")
        return tools

    def _server(self, name: str) -> Any:
        from stages.rollout.user.mcp_tools import McpServer

        if name not in self._servers:
            self._servers[name] = McpServer(self._settings.mcp_servers[name], self._stack)
        return self._servers[name]

    def _result(self, result: Any) -> Reply:
        """Return a result whose texts together are cut at `rollout.max_result_chars`."""
        left = self._settings.max_result_chars

        def cut(text: str) -> str:
            nonlocal left
            text = bounded(self._shown(text), left)
            left = max(left - len(text), 0)
            return text

        return as_reply(result, self._takes_images, cut)

    def _shown(self, text: str) -> str:
        """Return `text` as the policy reads it. Its tokens are stored and trained on, so it holds no secret."""
        return str(self._for_the_policy.scrub(text))

    def _limited(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call `function`, and interrupt it at the time limit. If it goes on, the driver kills the process."""
        limit_s = self._settings.timeout_s
        too_late = f"The call passed its limit of {limit_s:g} s."

        def interrupt(*_: object) -> None:
            raise TimeLimit(too_late)

        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, limit_s)
        try:
            result = function(*arguments, **keywords)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return self._runner.run(_awaited(result, limit_s, too_late)) if inspect.isawaitable(result) else result


def trouble_of(error: BaseException) -> Diagnosis | None:
    """Return how `error` may be an outage, or None if it is an ordinary failure of the call."""
    diagnosis = diagnose(error)
    # A look-up that finds nothing, and a program that runs too long, are everyday results of the policy's calls.
    is_a_sockets = diagnosis.address or str(error) == "timed out"
    ran_too_long = isinstance(error, TimeLimit) or (type(error) is TimeoutError and not is_a_sockets)
    if diagnosis.cause in ("sample", "rejected") or diagnosis.status in (404, 410) or ran_too_long:
        return None
    return diagnosis


def bounded(text: str, limit: int) -> str:
    cut = text if len(text) <= limit else f"{text[:limit]} [cut: {len(text) - limit} more characters]"
    return cut.encode(errors="replace").decode()


def as_reward(value: Any, giver: str) -> float | None:
    if value is None:
        return None
    reward = float(value) if hasattr(value, "__float__") else math.nan
    if not math.isfinite(reward) or abs(reward) > 3e38:
        raise ValueError(f"{giver} gave {value!r:.200}, where a reward is a finite number or None")
    return reward


def _innermost(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}"


async def _awaited(result: Any, limit_s: float, too_late: str) -> Any:
    try:
        async with asyncio.timeout(limit_s) as clock:
            return await result
    except TimeoutError:
        if clock.expired():
            raise TimeLimit(too_late) from None
        raise


class RolloutServer:
    def __init__(
        self,
        settings: RolloutConfig,
        sandbox: SandboxConfig,
        seed: int,
        secrets: dict[str, str],
        hidden: dict[str, str],
    ) -> None:
        self._settings, self._seed, self._redactor = settings, seed, Redactor(secrets)
        self._program = Program(self._code, settings, sandbox, self._redactor, for_the_policy=Redactor(hidden))
        self._loaded: Loaded | Refusal | None = None  # None if each session imports the code
        self._imports: Imports | None = None
        self.own_packages = own_packages(settings)
        self._redactor.scrub_output()
        # With an OPENAI_API_KEY at hand, openai-agents would upload each rollout to OpenAI as a trace.
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")

    def preload(self) -> bool:
        self._loaded = self._load()
        return not isinstance(self._loaded, Refusal)

    def before_forking(self, imports: Imports | None) -> None:
        self._imports = imports
        self._program.generators.find()

    def serve(self, channel: Channel) -> None:
        while True:
            channel.send(self._answer(*channel.receive()))

    def _load(self) -> Loaded | Refusal:
        """Import the code with seeded generators, so that a module draws the same numbers in every process."""
        try:
            with seeded(self._seed), self._imports.as_at_first() if self._imports else nullcontext():
                own = [tool for tool in self._settings.tools if tool not in self._settings.sandboxed_tools]
                return load(replace(self._settings, tools=own))
        except Refusal as refusal:
            return refusal
        except BaseException as error:
            return Refusal(f"The code of `rollout` failed as it was imported: {type(error).__name__}: {error}")

    def _code(self) -> tuple[Loaded, str]:
        """Return the user's code, and why it could not be imported before the fork, if it could not."""
        loaded = self._loaded or self._load()
        if isinstance(loaded, Refusal):
            raise loaded
        if not self._loaded:
            self._program.generators.find()
        return loaded, self._imports.reason if self._imports else ""

    def _answer(self, method: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
        scrub = self._redactor.scrub  # before a cut can part a secret
        try:
            return {"value": getattr(self._program, method)(*arguments)}
        except Refusal as refusal:
            message = shortened(scrub(str(refusal)))
            return {"error": message, "summary": message, "trouble": None}
        except BaseException as error:  # a tool may call `exit`
            trace = shortened(scrub(traceback.format_exc()))
            print(trace, file=sys.stderr)
            summary = bounded(scrub(str(error)) or type(error).__name__, self._settings.max_result_chars)
            return {"error": trace, "summary": summary, "trouble": trouble_of(error)}
