"""The op `converse` generates in several turns. The plan puts it in the place of `generate` when `rollout` asks."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import Any

import numpy as np

from conf.errors import Refusal
from conf.schema import Config
from stages.batch import Batch, Ragged
from stages.chat.stop_strings import check_stop_strings
from stages.chat.trajectory import Trajectory
from stages.engines.allowed import encode_sets
from stages.engines.inputs import ALLOWED, ROUTED_EXPERTS, TEMPERATURES, sampled_inputs
from stages.engines.requests import TOKEN_VERSIONS, UNFINISHED
from stages.engines.sync_policy import version_before
from stages.images.spans import IMAGE_SPANS, spans_of
from stages.ops.failures import NOT_APPLICABLE
from stages.ops.generate import COLUMNS, LENGTH_METRICS, SETTINGS, log_entropy
from stages.ops.reward import ROLLOUT_SCORE
from stages.stage import Context, stage

MCP_KEYS = {"command": {"command", "args", "env", "cwd", "type"}, "url": {"url", "headers", "type"}}
TOKEN_COLUMNS = {"response_ids": np.int32, "loss_mask": bool, "sampler_logprobs": np.float32, "prompt_mask": bool}
TOKEN_COLUMNS |= {TOKEN_VERSIONS: np.int32, TEMPERATURES: np.float32, ALLOWED: np.int32, ROUTED_EXPERTS: np.int16}


def _check_converse(config: Config) -> None:
    rollout = config.rollout
    check_stop_strings(config.sampling.stop)
    if not rollout.is_multi_turn:
        raise Refusal("The op converse needs rollout.tools, .mcp_servers, .environment or .agent. Use `generate`.")
    given = [name for name in ("harness", "agent", "tools", "mcp_servers", "environment") if vars(rollout)[name]]
    if rollout.has_agent and given[1:]:
        raise Refusal(
            f"rollout.{given[0]} makes its own calls, so rollout.{given[1]} would do nothing. Set one of them."
        )
    if rollout.harbor and rollout.environment:
        raise Refusal("A Harbor task is the environment, so rollout.environment would do nothing. Set one of them.")
    if config.sampling.tokens_per_round and rollout.concurrency < config.runtime.sample_per_episode:
        raise Refusal(
            f"With sampling.tokens_per_round, each of {config.runtime.sample_per_episode} paused rollouts keeps its "
            f"process, and rollout.concurrency allows {rollout.concurrency}. Raise it to runtime.sample_per_episode."
        )
    for name, server in rollout.mcp_servers.items():
        if not (isinstance(server, dict) and any(key in server and set(server) <= MCP_KEYS[key] for key in MCP_KEYS)):
            raise Refusal(f"rollout.mcp_servers.{name} must be {{command, args, env, cwd}} or {{url, headers}}.")
        if server.get("type") == "sse" or not isinstance(server.get("args", []), list):
            raise Refusal(f"rollout.mcp_servers.{name} must speak stdio or Streamable HTTP, with `args` as a list.")


def _columns_written(config: Config) -> list[str]:
    has_environment = any(rollout.environment for rollout in config.rollouts)
    applies = {
        "prompt": has_environment,
        "prompt_ids": True,
        "prompt_mask": config.has_agent,
        "rollout_messages": True,
        "transcript": True,
        "rollout_environment": has_environment,
        "open_reasoning": True,
        "rollout_error": True,
        ROLLOUT_SCORE: config.rollouts_give_rewards,
        TOKEN_VERSIONS: config.sampling.tokens_per_round,
        IMAGE_SPANS: config.has_images,
    }
    return [*COLUMNS, *sampled_inputs(config), *(column for column, is_written in applies.items() if is_written)]


@stage(
    reads=["row"],
    writes=_columns_written,
    settings=SETTINGS,
    continues=True,
    role="conversation",
    needs="sampling",
    check=_check_converse,
    logs=[
        *LENGTH_METRICS,
        *("turn_limit_fraction", "turns", "tool_calls", "tool_errors", "tool_seconds", "cached_token_fraction"),
        *("rows_per_sample", "rollout_failures", "malformed_calls"),
    ],
)
def converse(batch: Batch, context: Context[None], trajectories: Sequence[Trajectory] = ()) -> dict[str, Any]:
    """Return the columns of rollouts that flows/runtime/steps/conversations.py has run.

    A sample stays one row of the batch, so that it counts once everywhere. Its later sequences follow the first in
    `response_ids`, and `prompt_mask` marks their prompts, at which an engine parts them again.
    """
    _log([one for one in trajectories if not one.is_paused], context)
    for task, rows in batch.task_rows().items():
        _log([trajectories[row] for row in rows if not trajectories[row].is_paused], context.of_task(task))
    if errors := [one.error for one in trajectories if one.error]:
        context.warn(f"{len(errors)} rollouts failed, and count as the worst. The first:\n{errors[0]}")
    tokens = list(map(_token_columns, trajectories))
    return {
        "prompt": tuple(one.prompt for one in trajectories),
        # A rollout that failed before its first turn has no tokens to train on, but every row needs a prompt.
        "prompt_ids": Ragged.from_rows(
            [one.sequences[0].prompt_ids if one.sequences else [0] for one in trajectories], np.int32
        ),
        **{name: Ragged.from_rows([one[name] for one in tokens], dtype) for name, dtype in TOKEN_COLUMNS.items()},
        IMAGE_SPANS: Ragged.from_rows(
            [spans_of(chain.from_iterable(part.ids for part in one.sequences)) for one in trajectories], np.int64
        ),
        "response": tuple(one.response for one in trajectories),
        "open_reasoning": tuple(one.open_reasoning for one in trajectories),
        "finish_reason": tuple(map(_finish_reason, trajectories)),
        "weight_version": np.array([one.version for one in trajectories], np.int64),
        "rollout_messages": tuple(None if one.is_single_turn else one.messages for one in trajectories),
        "transcript": tuple(one.transcript for one in trajectories),
        "rollout_environment": tuple(one.environment for one in trajectories),
        "rollout_error": tuple(one.error for one in trajectories),
        ROLLOUT_SCORE: np.array(list(map(_reward, trajectories)), np.float32),
    }


def _reward(trajectory: Trajectory) -> np.float32:
    if trajectory.error:
        return np.float32(np.nan)
    return np.float32(NOT_APPLICABLE if trajectory.reward is None else trajectory.reward)


def _token_columns(trajectory: Trajectory) -> dict[str, Any]:
    """Return a sample's row of each of `TOKEN_COLUMNS`."""
    columns: dict[str, Any] = {name: [] for name in TOKEN_COLUMNS}
    for number, sequence in enumerate(trajectory.sequences):
        prompt = sequence.prompt_ids if number else []
        columns["response_ids"] += prompt + sequence.response_ids
        columns["prompt_mask"] += [True] * len(prompt) + [False] * len(sequence.response_ids)
        columns["loss_mask"] += [False] * len(prompt) + sequence.loss_mask
        columns["sampler_logprobs"] += [0.0] * len(prompt) + sequence.logprobs
        columns[TOKEN_VERSIONS] += sequence.versions[:1] * len(prompt) + sequence.versions
        columns[TEMPERATURES] += [1.0] * len(prompt) + sequence.temperatures
        columns[ALLOWED] += [None] * len(prompt) + sequence.allowed
        columns[ROUTED_EXPERTS] += sequence.routed_experts
    experts: Any = np.concatenate(columns[ROUTED_EXPERTS]) if columns[ROUTED_EXPERTS] else []
    return columns | {ALLOWED: encode_sets(columns[ALLOWED]), ROUTED_EXPERTS: experts}


def _finish_reason(trajectory: Trajectory) -> str:
    """Return why a rollout ended. A limit wins over an error, so that the settings for cut responses still hold."""
    if trajectory.is_paused:
        return UNFINISHED
    if trajectory.limit:
        return "length"
    return "error" if trajectory.error else "stop"


def _log(trajectories: Sequence[Trajectory], context: Context[None]) -> None:
    sampled = [sum(sum(sequence.loss_mask) for sequence in one.sequences) for one in trajectories]
    context.count("response_tokens", sum(sampled))
    context.log("response_length", sampled)
    context.log("truncated_fraction", [bool(one.limit) for one in trajectories])
    context.log("turn_limit_fraction", [one.limit == "rollout.max_turns" for one in trajectories])
    for name in ("turns", "tool_calls", "tool_errors", "malformed_calls", "tool_seconds"):
        context.log(name, [getattr(one, name) for one in trajectories])
    cached, read = (sum(getattr(one, name) for one in trajectories) for name in ("cached_tokens", "context_tokens"))
    context.log("cached_token_fraction", cached, count=read)
    if context.config.has_agent:
        context.log("rows_per_sample", [len(one.sequences) for one in trajectories])
    if context.phase == "train":
        context.log("staleness", [version_before(context.episode) - one.version for one in trajectories if one.turns])
        sequences = [sequence for one in trajectories for sequence in one.sequences]
        log_entropy(np.array([value for one in sequences for value in compress(one.logprobs, one.loss_mask)]), context)
    context.count("rollout_failures", sum(bool(one.error) for one in trajectories))
