"""A `Conversation` takes messages, has the policy write the next turn, and records every token as it was sampled."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from conf.schema import Config, SamplingConfig
from stages.chat import ROW_FIELDS, Message, bare_message
from stages.chat.call_formats import is_malformed_call
from stages.chat.grammars import Constraint, Unconstrainable, grammar_for
from stages.chat.replies import PROMPT_TAIL
from stages.chat.template import called_function
from stages.chat.trajectory import TokenSequence, Trajectory
from stages.engines.inputs import ModelInput
from stages.engines.requests import Completion, Request
from stages.images.store import ImageStore
from stages.ops.generate import phase_sampling, records_sets
from stages.rollout import encoding
from stages.rollout.images import RolloutImages
from stages.seeds import derive_seed

Complete = Callable[[Request], Awaitable[Completion]]
WithChat = Callable[..., Awaitable[Any]]  # calls a function whose first argument is the `Chat`
TURNS, TOKENS, TURN_TOKENS = "rollout.max_turns", "sampling.max_new_tokens", "rollout.max_turn_tokens"
# The tokens of a streamed turn's parts double from the first to the longest, since each part is a request of its own.
FIRST_PART, LONGEST_PART = 8, 256


class LimitReached(Exception):
    """The rollout gets no further turn."""


class AgentMisused(Exception):
    """An agent cannot be trained as it is written. That is the user's bug, whatever the policy wrote."""


class Turn(NamedTuple):
    message: Message
    text: str  # with its reasoning and its calls
    is_cut: bool
    prompt_tokens: int
    completion_tokens: int
    stop_string: str | None = None  # the one of `TurnOptions.stop` that has ended it


class Progress(NamedTuple):
    """`Progress` is how the message of a turn that is being sampled will begin."""

    prompt_tokens: int
    reasoning: str = ""
    content: str = ""


Watcher = Callable[[Progress], None]


@dataclass(frozen=True)
class TurnOptions:
    """`TurnOptions` are what an agent's request asks of one turn."""

    max_tokens: int | None = None
    stop: Sequence[str] = ()
    temperature: float | None = None
    top_p: float | None = None
    constraint: Constraint | None = None


@dataclass(frozen=True)
class TurnRules:
    """`TurnRules` are what the run's settings say about every rollout of a phase."""

    turns: int
    turn_tokens: int | None
    new_tokens: int  # of a rollout's turns, and of the results and observations between them
    tokens: int  # of each sequence with its prompt: the model's positions, or fewer under data.max_prompt_tokens
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    heeds_temperature: bool = True  # whether a request's temperature replaces that of `sampling`
    is_training: bool = False
    records_sets: bool = False

    @classmethod
    def of(cls, config: Config, phase: str, positions: float) -> "TurnRules":
        rollout, sampling, is_training = config.rollout, config.sampling, phase == "train"
        longest = int(min(config.longest_sample if config.row_limit else 2**31, positions))
        heeds_temperature = rollout.request_temperature and (is_training or sampling.eval_temperature is None)
        limits = rollout.max_turns, rollout.max_turn_tokens, sampling.max_new_tokens, longest
        return cls(*limits, phase_sampling(config, phase), heeds_temperature, is_training, records_sets(config))

    def sampling_for(self, options: TurnOptions) -> SamplingConfig:
        sampling = replace(self.sampling, stop=[*self.sampling.stop, *options.stop])
        if options.top_p is not None and sampling.top_p == 1:
            sampling = replace(sampling, top_p=options.top_p)
        if options.temperature is not None and self.heeds_temperature:
            sampling = replace(sampling, temperature=options.temperature)
        if sampling.temperature == 0 and self.is_training and options.temperature == 0:
            raise AgentMisused(
                "The agent asks for temperature 0. Greedy sampling never explores, so nothing could be learnt.\n"
                "Set sampling.temperature=1, which then holds over every request, or let the agent leave it out."
            )
        return sampling


class Conversation:
    """One caller at a time may use a conversation. `inputs` are the sample's further fields of `ModelInput`."""

    def __init__(
        self,
        complete: Complete,
        with_chat: WithChat,
        rules: TurnRules,
        seed: int,
        inputs: Mapping[str, Any],
        images: ImageStore | None = None,
    ) -> None:
        self._complete, self._with_chat, self._seed, self._inputs = complete, with_chat, seed, inputs
        self.rules, self.trajectory = rules, Trajectory()
        self.images = RolloutImages(images, with_chat)
        self._calls = 0
        self._unread: list[Message] = []  # results that came after the last turn

    async def reply(
        self, messages: list[Message], options: TurnOptions = TurnOptions(), watcher: Watcher | None = None
    ) -> Turn:
        """Sample the next turn. Messages that continue a sequence add only their new tokens. Others begin one."""
        trajectory, sampling = self.trajectory, self.rules.sampling_for(options)
        sequence = self._continued_by(messages)
        news = messages[len(sequence.messages) :] if sequence else _after_the_last_turn(messages)
        if sequence:
            self._unread = self._unread or news
        self.require_a_turn()
        earlier, added = await self._context(sequence, messages)
        room = self._room(len(earlier), len(added))
        context = earlier + added
        request = Request(
            ModelInput.of(context, **self._inputs),
            max_tokens=min(room, self.rules.turn_tokens or room, options.max_tokens or room),
            seed=derive_seed(self._seed, trajectory.turns) if trajectory.turns else self._seed,
            sampling=sampling,
            grammar=await self._grammar(messages, options.constraint),
            seen=max(len(earlier) - 1, 0),
            records_sets=self.rules.records_sets,
            messages=messages,
            constraint=options.constraint,
        )
        if watcher:
            completion = await self._complete_in_parts(request, options.stop, watcher)
        else:
            completion = await self._complete(request)
        message, text = await self._read(completion, context, messages[0].get("tools"))
        stop_string = min((one for one in options.stop if one in text), key=text.find, default=None)
        for string in options.stop:
            message["content"] = message["content"].partition(string)[0]

        self._unread = []
        if trajectory.sequences:
            trajectory.messages += map(bare_message, news)
        else:
            trajectory.prompt = list(map(bare_message, messages))
        if not sequence:
            sequence, added = TokenSequence(added), []
            trajectory.sequences.append(sequence)
        sequence.add_turn(added, completion, sampling.temperature)
        sequence.messages = [*messages, message]
        trajectory.messages.append(message)
        trajectory.turns += 1
        trajectory.response = text
        trajectory.context_tokens += len(context)
        trajectory.cached_tokens += completion.cached_tokens
        limit = TOKENS if request.max_tokens == room else TURN_TOKENS
        trajectory.limit = "" if completion.stopped else limit
        return Turn(message, text, not completion.stopped, len(context), len(completion.ids), stop_string)

    async def count_tokens(self, messages: list[Message]) -> int:
        """Return how many tokens the policy would read before its reply to `messages`."""
        return sum(map(len, await self._context(self._continued_by(messages), messages)))

    async def _context(self, sequence: TokenSequence | None, messages: list[Message]) -> tuple[list[int], list[int]]:
        """Return the tokens of `messages`: those that `sequence` has already, and the others."""
        if not sequence:
            return [], await self._with_chat(encoding.prompt_ids, messages)
        ids, news = sequence.ids, messages[len(sequence.messages) :]
        return ids, await self._with_chat(encoding.ids_after, sequence.messages, ids[-1], news)

    async def _complete_in_parts(self, request: Request, stop: Sequence[str], watcher: Watcher) -> Completion:
        """Complete `request`, and tell `watcher` of each part. A token's draw does not depend on where parts end."""
        prompt, has_tools = request.input.prompt, bool(request.messages[0].get("tools"))
        watcher(Progress(len(prompt)))
        if request.grammar:  # a sampler cannot take one up in the middle
            return await self._complete(request)
        parts: list[Completion] = []
        request = replace(request, turn_tokens=request.max_tokens)
        while True:
            size = min(FIRST_PART << len(parts), LONGEST_PART, request.max_tokens)
            parts.append(part := await self._complete(replace(request, max_tokens=size)))
            if part.stopped or len(part.ids) != size or size == request.max_tokens:
                return Completion.joined(parts)
            request = request.after(part.ids)
            tail, sampled = prompt[-PROMPT_TAIL:].tolist(), request.input.response.tolist()
            reasoning, content = await self._with_chat(encoding.settled_reply, tail, sampled, has_tools, stop)
            watcher(Progress(len(prompt), reasoning, content))

    async def _grammar(self, messages: list[Message], constraint: Constraint | None) -> str | None:
        if constraint and self.rules.sampling.ignore_eos:
            raise Unconstrainable("sampling.ignore_eos goes on past the end of any grammar")
        return await self._with_chat(grammar_for, messages[:1], constraint) if constraint else None

    async def _read(
        self, completion: Completion, context: list[int], tools: list[Message] | None
    ) -> tuple[Message, str]:
        """Return a sampled turn as a message, and as text."""
        tools = tools if completion.stopped else None  # a call that was cut is none
        message, text = await self._with_chat(encoding.read_reply, context, completion.ids.tolist(), tools)
        self.trajectory.open_reasoning = await self._with_chat(encoding.open_reasoning, context)
        self.trajectory.malformed_calls += bool(tools) and is_malformed_call(message)
        for call in message.get("tool_calls", ()):
            self._calls += 1
            call["id"] = f"call{self._calls:05d}"  # Mistral takes only nine letters and digits
        return message, text

    async def unread_by_the_template(self, names: list[str]) -> list[str]:
        return list(await self._with_chat(encoding.unread_arguments, names)) if names else []

    async def can_reason(self) -> bool:
        return bool(await self._with_chat(encoding.can_reason))

    def require_a_turn(self) -> None:
        if self.trajectory.turns >= self.rules.turns:
            self.trajectory.limit = TURNS
            raise LimitReached(f"The rollout has had its {self.rules.turns} turns ({TURNS}).")

    async def finish(self) -> Trajectory:
        """Return the trajectory. A tool's result that the policy never read has no tokens, but rewards see it."""
        self.trajectory.messages += map(bare_message, self._unread)
        pieces = [(number, *piece) for number, one in enumerate(self.trajectory.sequences) for piece in one.pieces()]
        texts = await self._with_chat(encoding.texts, [ids for _, ids, _ in pieces])
        self.trajectory.transcript = [
            {"row": number, "trained": trained, "text": text}
            for (number, _, trained), text in zip(pieces, texts, strict=True)
        ]
        return self.trajectory

    def _room(self, earlier: int, added: int) -> int:
        """Return the room for sampled tokens in a sequence of `earlier` tokens, once it has `added` more.

        What leaves no room is not added, as in TRL. A sequence's prompt takes none of the new tokens, and counts only
        against the length of its own sequence.
        """
        sequences, limits = self.trajectory.sequences, self.rules
        new_tokens = sum(len(one.response_ids) for one in sequences) + (added if earlier else 0)
        room = min(limits.tokens - earlier - added, limits.new_tokens - new_tokens)
        if room < 1:
            self.trajectory.limit = TOKENS
            raise LimitReached(
                f"The rollout has used its tokens ({TOKENS}, or {limits.tokens} in one sequence with its prompt)."
                if sequences
                else f"The prompt has {added} tokens, and a sample has room for {limits.tokens}. "
                "Raise data.max_prompt_tokens, if the model's positions allow it."
            )
        return room

    def _continued_by(self, messages: list[Message]) -> TokenSequence | None:
        given, sequences = list(map(_meaning, messages)), self.trajectory.sequences
        begun = [one for one in sequences if list(map(_meaning, one.messages)) == given[: len(one.messages)]]
        return max(begun, key=lambda one: len(one.messages), default=None)


def _meaning(message: Message) -> tuple[Any, ...]:
    """Return what must be the same in a message that a client sends back. Clients drop reasoning and reformat JSON."""
    calls = [called_function(call) for call in message.get("tool_calls") or ()]
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    arguments = [(call["name"], json.dumps(call["arguments"], sort_keys=True)) for call in calls]
    return message["role"], content, arguments, *(message.get(name) for name in ROW_FIELDS)


def _after_the_last_turn(messages: list[Message]) -> list[Message]:
    last = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=-1)
    return messages[last + 1 :]
