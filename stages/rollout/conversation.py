"""The core of a rollout: messages in, the policy's next turn out, and every token recorded as it was sampled."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from conf.schema import Config
from stages.chat import ROW_FIELDS, Message
from stages.chat.template import called_function
from stages.chat.trajectory import TokenRow, Trajectory
from stages.engines.base import Completion, TurnRequest
from stages.rollout import encoding
from stages.seeds import derive_seed

Complete = Callable[[TurnRequest], Awaitable[Completion]]
WithChat = Callable[..., Awaitable[Any]]  # calls a function of `encoding.py`
TURNS, TOKENS, TURN_TOKENS = "rollout.max_turns", "sampling.max_new_tokens", "rollout.max_turn_tokens"


class LimitReached(Exception):
    """The rollout gets no further turn."""


class Turn(NamedTuple):
    message: Message
    text: str  # with its reasoning and its calls
    is_cut: bool
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Limits:
    turns: int
    turn_tokens: int | None
    new_tokens: int  # of its turns, and of the results and observations between them
    tokens: int  # of the whole sample: the model's positions, or fewer under data.max_prompt_tokens

    @classmethod
    def of(cls, config: Config, positions: float) -> "Limits":
        rollout, longest = config.rollout, int(min(config.longest_sample if config.row_limit else 2**31, positions))
        return cls(rollout.max_turns, rollout.max_turn_tokens, config.sampling.max_new_tokens, longest)


class Conversation:
    """One caller at a time may use it."""

    def __init__(self, complete: Complete, with_chat: WithChat, limits: Limits, seed: int) -> None:
        self._complete, self._with_chat, self._limits, self._seed = complete, with_chat, limits, seed
        self.trajectory = Trajectory()
        self._calls = 0
        self._unread: list[Message] = []  # results that came after the last turn

    async def reply(self, messages: list[Message], max_tokens: int | None = None, stop: Sequence[str] = ()) -> Turn:
        """Messages that continue a row add only the new ones' tokens to it. Any others begin a row."""
        trajectory = self.trajectory
        row = self._continued_by(messages)
        news = messages[len(row.messages) :] if row else _after_the_last_turn(messages)
        if row:
            self._unread = self._unread or news
        self.require_a_turn()
        if row:
            added = await self._with_chat(encoding.ids_after, row.messages, row.response_ids[-1], news)
        else:
            added = await self._with_chat(encoding.prompt_ids, messages)
        room = self._room(len(added), is_a_prompt=not row)
        context = (row.ids if row else []) + added
        limit = min(room, self._limits.turn_tokens or room, max_tokens or room)
        seed = derive_seed(self._seed, trajectory.turns) if trajectory.turns else self._seed
        request = TurnRequest(np.array(context, np.int32), limit, seed, tuple(stop), is_later=bool(row))
        completion = await self._complete(request)

        sampled = completion.ids.tolist()
        tools = messages[0].get("tools") if completion.stopped else None  # a call that was cut is none
        message, text = await self._with_chat(encoding.read_reply, context, sampled, tools)
        trajectory.open_reasoning = await self._with_chat(encoding.open_reasoning, context)
        for string in stop:
            message["content"] = message["content"].partition(string)[0]
        for call in message.get("tool_calls", ()):
            self._calls += 1
            call["id"] = f"call{self._calls:05d}"  # Mistral takes only nine letters and digits

        self._unread = []
        if trajectory.rows:
            trajectory.messages += map(_without_row_fields, news)
        else:
            trajectory.prompt = list(map(_without_row_fields, messages))
        if row:
            row.add(added)
        else:
            trajectory.rows.append(row := TokenRow(added))
        row.add(sampled, completion.logprobs.tolist())
        row.messages = [*messages, message]
        trajectory.messages.append(message)
        trajectory.turns += 1
        trajectory.response, trajectory.version = text, completion.version
        trajectory.context_tokens += len(context)
        trajectory.cached_tokens += completion.cached_tokens
        trajectory.limit = "" if completion.stopped else TOKENS if limit == room else TURN_TOKENS
        return Turn(message, text, not completion.stopped, len(context), len(sampled))

    async def unread_by_the_template(self, names: list[str]) -> list[str]:
        return list(await self._with_chat(encoding.unread_arguments, names)) if names else []

    def require_a_turn(self) -> None:
        if self.trajectory.turns >= self._limits.turns:
            self.trajectory.limit = TURNS
            raise LimitReached(f"The rollout has had its {self._limits.turns} turns ({TURNS}).")

    async def finish(self) -> Trajectory:
        """A result that the policy had no room or turn to read has no tokens, but it happened, so rewards see it."""
        self.trajectory.messages += map(_without_row_fields, self._unread)
        pieces = [(number, *piece) for number, row in enumerate(self.trajectory.rows) for piece in row.pieces()]
        texts = await self._with_chat(encoding.texts, [ids for _, ids, _ in pieces])
        self.trajectory.transcript = [
            {"row": number, "trained": trained, "text": text}
            for (number, _, trained), text in zip(pieces, texts, strict=True)
        ]
        return self.trajectory

    def _room(self, added: int, is_a_prompt: bool) -> int:
        """For sampled tokens, once so many others are added. What leaves none is not added, as in TRL."""
        rows, limits = self.trajectory.rows, self._limits
        new_tokens = sum(len(row.response_ids) for row in rows) + (0 if is_a_prompt else added)
        room = min(limits.tokens - self.trajectory.tokens - added, limits.new_tokens - new_tokens)
        if room < 1:
            self.trajectory.limit = TOKENS
            raise LimitReached(
                f"The rollout has used its tokens ({TOKENS}, or with its prompts {limits.tokens})."
                if rows
                else f"The prompt has {added} tokens, and a sample has room for {limits.tokens}. "
                "Raise data.max_prompt_tokens, if the model's positions allow it."
            )
        return room

    def _continued_by(self, messages: list[Message]) -> TokenRow | None:
        given = list(map(_meaning, messages))
        rows = [row for row in self.trajectory.rows if list(map(_meaning, row.messages)) == given[: len(row.messages)]]
        return max(rows, key=lambda row: len(row.messages), default=None)


def _meaning(message: Message) -> tuple[Any, ...]:
    """What must be the same in a message that a client sends back. Clients drop reasoning, and reformat JSON."""
    calls = [called_function(call) for call in message.get("tool_calls") or ()]
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    arguments = [(call["name"], json.dumps(call["arguments"], sort_keys=True)) for call in calls]
    return message["role"], content, arguments, *(message.get(name) for name in ROW_FIELDS)


def _after_the_last_turn(messages: list[Message]) -> list[Message]:
    last = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=-1)
    return messages[last + 1 :]


def _without_row_fields(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in ROW_FIELDS}
