"""Generation in several turns. The plan puts this op in the place of `generate` when `rollout` asks for turns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from conf.errors import Refusal
from conf.schema import Config
from stages.batch import Batch, Ragged
from stages.chat.stop_strings import check_stop_strings
from stages.chat.trajectory import Trajectory
from stages.engines.sync_policy import version_before
from stages.ops.failures import NOT_APPLICABLE
from stages.ops.generate import COLUMNS, LENGTH_METRICS, SETTINGS
from stages.ops.reward import ROLLOUT_SCORE
from stages.stage import Context, stage

MCP_KEYS = {"command": {"command", "args", "env", "cwd", "type"}, "url": {"url", "headers", "type"}}


def _check_converse(config: Config) -> None:
    rollout = config.rollout
    check_stop_strings(config.sampling.stop)
    if not rollout.is_multi_turn:
        raise Refusal("The op converse needs rollout.tools, .mcp_servers, .environment or .agent. Use `generate`.")
    if rollout.agent and (others := [name for name in ("tools", "mcp_servers", "environment") if vars(rollout)[name]]):
        raise Refusal(f"rollout.agent makes its own calls, so rollout.{others[0]} would do nothing. Set one of them.")
    if config.sampling.tokens_per_round:
        raise Refusal(
            "sampling.tokens_per_round cannot pause a rollout of several turns, whose tools hold state. "
            "Use runtime.max_staleness or runtime.refill."
        )
    for name, server in rollout.mcp_servers.items():
        if not (isinstance(server, dict) and any(key in server and set(server) <= MCP_KEYS[key] for key in MCP_KEYS)):
            raise Refusal(f"rollout.mcp_servers.{name} must be {{command, args, env, cwd}} or {{url, headers}}.")
        if server.get("type") == "sse" or not isinstance(server.get("args", []), list):
            raise Refusal(f"rollout.mcp_servers.{name} must speak stdio or Streamable HTTP, with `args` as a list.")


def _columns_written(config: Config) -> list[str]:
    rollout = config.rollout
    applies = {
        "prompt": rollout.environment,
        "prompt_ids": True,
        "prompt_mask": rollout.agent,
        "rollout_messages": True,
        "transcript": True,
        "rollout_environment": rollout.environment,
        "open_reasoning": True,
        "rollout_error": True,
        ROLLOUT_SCORE: rollout.gives_rewards,
    }
    return [*COLUMNS, *(column for column, is_written in applies.items() if is_written)]


@stage(
    reads=["row"],
    writes=_columns_written,
    settings=SETTINGS,
    role="conversation",
    needs="sampling",
    check=_check_converse,
    logs=[
        *LENGTH_METRICS,
        *("turn_limit_fraction", "turns", "tool_calls", "tool_errors", "tool_seconds", "cached_token_fraction"),
        *("rows_per_sample", "rollout_failures"),
    ],
)
def converse(batch: Batch, context: Context[None], trajectories: Sequence[Trajectory] = ()) -> dict[str, Any]:
    """The columns of finished rollouts, which flows/runtime/steps/conversations.py has run.

    A sample stays one row of the batch, so that it counts once everywhere. Its later rows follow the first in
    `response_ids`, and `prompt_mask` marks their prompts, at which an engine parts them again.
    """
    tokens: dict[str, list[list[Any]]] = {"ids": [], "loss_mask": [], "logprobs": [], "prompt_mask": []}
    for trajectory in trajectories:
        for column in tokens.values():
            column.append([])
        for number, row in enumerate(trajectory.rows):
            prompt = row.prompt_ids if number else []
            tokens["ids"][-1] += prompt + row.response_ids
            tokens["loss_mask"][-1] += [False] * len(prompt) + row.loss_mask
            tokens["logprobs"][-1] += [0.0] * len(prompt) + row.logprobs
            tokens["prompt_mask"][-1] += [True] * len(prompt) + [False] * len(row.response_ids)
    _log(trajectories, context)
    rewards = [np.nan if one.error else NOT_APPLICABLE if one.reward is None else one.reward for one in trajectories]
    return {
        "prompt": tuple(one.prompt for one in trajectories),
        # A rollout that failed before its first turn has no tokens to train on, but every row needs a prompt.
        "prompt_ids": Ragged.from_rows([one.rows[0].prompt_ids if one.rows else [0] for one in trajectories], np.int32),
        "response_ids": Ragged.from_rows(tokens["ids"], np.int32),
        "loss_mask": Ragged.from_rows(tokens["loss_mask"], bool),
        "sampler_logprobs": Ragged.from_rows(tokens["logprobs"], np.float32),
        "prompt_mask": Ragged.from_rows(tokens["prompt_mask"], bool),
        "response": tuple(one.response for one in trajectories),
        "open_reasoning": tuple(one.open_reasoning for one in trajectories),
        "finish_reason": tuple(map(_finish_reason, trajectories)),
        "weight_version": np.array([one.version for one in trajectories], np.int64),
        "rollout_messages": tuple(one.messages for one in trajectories),
        "transcript": tuple(one.transcript for one in trajectories),
        "rollout_environment": tuple(one.environment for one in trajectories),
        "rollout_error": tuple(one.error for one in trajectories),
        ROLLOUT_SCORE: np.array([np.float32(reward) for reward in rewards], np.float32),
    }


def _finish_reason(trajectory: Trajectory) -> str:
    """A limit comes before an error, so that the settings for cut responses also hold for one that then failed."""
    if trajectory.limit:
        return "length"
    return "error" if trajectory.error else "stop"


def _log(trajectories: Sequence[Trajectory], context: Context[None]) -> None:
    sampled = [sum(sum(row.loss_mask) for row in one.rows) for one in trajectories]
    context.count("response_tokens", sum(sampled))
    context.log("response_length", sampled)
    context.log("truncated_fraction", [bool(one.limit) for one in trajectories])
    context.log("turn_limit_fraction", [one.limit == "rollout.max_turns" for one in trajectories])
    for name in ("turns", "tool_calls", "tool_errors", "tool_seconds"):
        context.log(name, [getattr(one, name) for one in trajectories])
    cached, read = (sum(getattr(one, name) for one in trajectories) for name in ("cached_tokens", "context_tokens"))
    context.log("cached_token_fraction", cached, count=read)
    if context.config.rollout.agent:
        context.log("rows_per_sample", [len(one.rows) for one in trajectories])
    if context.phase == "train":
        context.log("staleness", [version_before(context.episode) - one.version for one in trajectories if one.rows])
    errors = [one.error for one in trajectories if one.error]
    context.count("rollout_failures", len(errors))
    if errors:
        context.warn(f"{len(errors)} rollouts failed, and count as the worst. The first:\n{errors[0]}")
