"""The user's code for one rollout. The driver calls these methods, one at a time."""

import asyncio
import inspect
import os
import random
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from conf.errors import Refusal
from conf.redaction import Redactor
from conf.schema.rollout import RolloutConfig
from stages.rollout.user.loading import Loaded, methods_of, require_distinct, schema_of, style_of
from stages.rollout.user.texts import as_reward, as_text, bounded, plain_attributes


class TimeLimit(BaseException):
    """Not an `Exception`, which the user's code may catch."""


class Program:
    def __init__(self, loaded: Loaded, settings: RolloutConfig, redactor: Redactor, for_the_policy: Redactor) -> None:
        self._loaded, self._settings = loaded, settings
        self._redactor, self._for_the_policy = redactor, for_the_policy
        self._stack, self._runner = ExitStack(), asyncio.Runner()
        self._tools = {tool.__name__: tool for tool in loaded.tools}
        self._servers: dict[str, Any] = {}
        self._environment: Any = None
        self._return: float | None = None  # the sum of its steps' rewards

    def start(self, seed: int, log: str | None, described: dict[str, Any]) -> int:
        self._seed, self._described = seed % 2**31, described
        random.seed(self._seed)
        np.random.seed(self._seed)  # a fork would leave every rollout the same state
        if log:
            with open(log, "ab") as stream:
                os.dup2(stream.fileno(), 1)
                os.dup2(stream.fileno(), 2)
        return os.getpid()

    def describe(self) -> dict[str, Any]:
        """The fields of `processes.Described`."""
        style, methods = None, []
        if self._loaded.make_environment:
            self._environment = self._loaded.make_environment(**self._settings.environment_args)
            style = style_of(self._environment, self._settings.environment_style)
            self._described["style"], methods = style, methods_of(self._environment) if style == "trl" else []
        served = [(name, tool) for name in self._settings.mcp_servers for tool in self._listed(name)]
        tools = [*map(schema_of, [*self._loaded.tools, *methods]), *(tool for _, tool in served)]
        require_distinct([tool["function"]["name"] for tool in tools])
        return {
            "tools": self._for_the_policy.scrub(tools),
            "methods": [method.__name__ for method in methods],
            "servers": {tool["function"]["name"]: name for name, tool in served},
            "style": style,
            "has_reward": bool(self._loaded.agent or style == "gym" or hasattr(self._environment, "get_reward")),
        }

    def tool(self, name: str, arguments: dict[str, Any]) -> str:
        if server := self._described["servers"].get(name):
            return self._text(self._limited(lambda: self._server(server).call(name, arguments)))
        if name not in self._tools:
            raise ValueError(f"Tool {name} not found.")
        return self._text(self._limited(self._tools[name], **arguments))

    def reset(self, row: dict[str, Any]) -> str | None:
        assert self._loaded.make_environment
        self._environment = environment = self._limited(
            self._loaded.make_environment, **self._settings.environment_args
        )
        if self._described["style"] == "trl":
            self._tools = {method.__name__: method for method in methods_of(environment)}
            _reseed(self._seed, environment, sys.modules.get(type(environment).__module__))
            observation = self._limited(environment.reset, **row)
            return None if observation is None else self._shown(observation)
        given = {"seed": self._seed} | {name: value for name, value in row.items() if value is not None}
        taken = {name: given[name] for name in inspect.signature(environment.reset).parameters if name in given}
        result = self._limited(environment.reset, **taken)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise Refusal(
                f"The environment's `reset` gave {result!r:.200}, where Gymnasium's gives (text, info). "
                "If it is in TRL's style, set rollout.environment_style=trl."
            )
        return self._shown(result[0])

    def step(self, action: str) -> str | None:
        """The next observation, or None at the end."""
        observation, reward, terminated, truncated, _ = self._limited(self._environment.step, action)
        self._return = (self._return or 0.0) + (as_reward(reward, "The environment's `step`") or 0.0)
        return None if terminated or truncated else self._text(observation)

    def outcome(self) -> tuple[float | None, dict[str, str]]:
        if self._described["style"] == "gym":
            return self._return, {}
        reward = self._limited(getattr(self._environment, "get_reward", lambda: None))
        attributes = self._limited(plain_attributes, self._environment, self._redactor)
        return as_reward(reward, "The environment's `get_reward`"), attributes

    def agent(self, row: dict[str, Any], base_url: str, api_key: str) -> float | None:
        assert self._loaded.agent
        result = self._loaded.agent(row, base_url, api_key)
        return as_reward(self._runner.run(_awaited(result)) if inspect.isawaitable(result) else result, "The agent")

    def close(self) -> None:
        """In TRL's style `close` would be a tool."""
        with self._stack:
            if self._described["style"] == "gym" and hasattr(self._environment, "close"):
                self._limited(self._environment.close)

    def _listed(self, name: str) -> list[dict[str, Any]]:
        try:
            tools: list[dict[str, Any]] = self._server(name).schemas()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise Refusal(
                f"rollout.mcp_servers.{name} did not list its tools: {type(error).__name__}: {error}"
            ) from None
        if not tools:
            raise Refusal(f"rollout.mcp_servers.{name} has no tools.")
        return tools

    def _server(self, name: str) -> Any:
        from stages.rollout.user.mcp_tools import McpServer

        if name not in self._servers:
            self._servers[name] = McpServer(self._settings.mcp_servers[name], self._stack)
        return self._servers[name]

    def _text(self, result: Any) -> str:
        return bounded(self._shown(result), self._settings.max_result_chars)

    def _shown(self, result: Any) -> str:
        """Return `result` as the policy reads it. Its tokens are stored and trained on, so it holds no secret."""
        return str(self._for_the_policy.scrub(as_text(result)))

    def _limited(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Interrupts it at the limit, which keeps the process. If it does not end then, the driver kills that."""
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


def _reseed(seed: int, *owners: Any) -> None:
    """TRL resets one instance again and again. Each of ours is new, so its own generator would always draw the same."""
    values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    kinds = random.Random | np.random.RandomState | np.random.Generator
    for offset, generator in enumerate(value for value in values if isinstance(value, kinds)):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed + offset).state
        else:
            generator.seed(seed + offset)


async def _awaited(result: Any, limit_s: float | None = None, too_late: str = "") -> Any:
    try:
        async with asyncio.timeout(limit_s) as clock:
            return await result
    except TimeoutError:
        if clock.expired():
            raise TimeoutError(too_late) from None
        raise
