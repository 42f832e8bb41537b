"""These settings are for rollouts of several turns: tools, environments and agents."""

from dataclasses import dataclass
from typing import Any

from conf.schema.sandbox import SANDBOXED_TOOLS
from conf.schema.setting import ConfigSection, changeable, setting

PROMPT_OF_THE_ENVIRONMENT = "builtin:environment"  # the data of an environment that has none


@dataclass
class RolloutConfig(ConfigSection):
    tools: list[str] = setting(
        [], "Functions that the policy may call: `python`, `shell`, or your own as `file.py:name` or `module:name`."
    )
    mcp_servers: dict[str, Any] = setting(
        {}, "MCP servers whose tools the policy may call, by name: `{command, args, env, cwd}` or `{url, headers}`."
    )
    environment: str | None = setting(
        None, "A class or function that makes each rollout's environment, a dict of those, or an OpenEnv server's URL."
    )
    environment_args: dict[str, Any] = setting({}, "Keyword arguments for the environment.")
    environment_style: str = setting(
        "auto",
        "`auto` takes it for Gymnasium's if it has `step` and its `reset` takes a `seed`.",
        choices=("auto", "trl", "gym"),
    )
    agent: str | None = setting(None, "`agent(row, base_url, api_key)`, a program on OpenAI's or Anthropic's API.")
    harness: str | None = setting(None, "A shell command that runs an agent inside a sandbox, such as mini-swe-agent.")
    harbor: str | None = setting(None, "A folder of tasks in Harbor's layout. Each rollout works on one in a sandbox.")
    harbor_checks: int | None = changeable(
        None, "How many Harbor tasks are tried with their solutions before launch. Default: all.", at_least=1
    )
    request_temperature: bool = changeable(
        True, "An agent's `temperature` has its effect. Setting `sampling.temperature` turns this off."
    )
    host: str = changeable("127.0.0.1", "The address on which the endpoint for agents listens.")

    max_turns: int = setting(16, "The most turns of the assistant in one rollout.", at_least=1)
    max_turn_tokens: int | None = setting(
        None, "The most tokens of one turn. `sampling.max_new_tokens` bounds all turns and results.", at_least=1
    )
    max_result_chars: int = setting(16384, "A longer tool result or observation is cut.", at_least=1, at_most=2**22)
    limit_reward: float | None = setting(
        None, "The reward of an agent that raises once it has met a limit of turns or tokens. Default: it has failed."
    )
    timeout_s: float = changeable(
        120.0, "The limit for one call of a tool or an environment, and for an agent between two requests.", above=0
    )
    outage_wait_s: float = changeable(
        600.0,
        "How long a server that a tool, an environment or an agent cannot reach is waited for. Then the run stops.",
        at_least=0,
    )
    concurrency: int = changeable(
        256, "The most rollouts at once. The nodes' memory and cores may allow fewer.", at_least=1, at_most=2**14
    )
    nodes: str = changeable(
        "auto",
        "Which nodes run rollouts: `all`, the `driver`'s, or those with the Ray resource of this name. "
        "`auto` is `all`, unless a setting names a server on loopback.",
    )

    @property
    def is_multi_turn(self) -> bool:
        return bool(self.tools or self.mcp_servers or self.gives_rewards)

    @property
    def gives_rewards(self) -> bool:
        return bool(self.environment or self.harbor or self.has_agent)

    @property
    def own_data(self) -> str | None:
        """Return the data of a run that names none: Harbor's tasks, or one row for an environment to fill."""
        return self.harbor or (PROMPT_OF_THE_ENVIRONMENT if self.environment else None)

    @property
    def has_agent(self) -> bool:
        return bool(self.agent or self.harness)

    @property
    def uses_a_sandbox(self) -> bool:
        return bool(self.harness or self.sandboxed_tools)

    @property
    def sandboxed_tools(self) -> list[str]:
        """Return those of `python` and `shell` that a rollout has. A Harbor task always has a shell."""
        return [name for name in SANDBOXED_TOOLS if name in self.tools or (name == "shell" and self.harbor)]
