"""A `Trajectory` is one sample of several turns: its tokens, its messages and its reward."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from stages.chat import Message, Prompt
from stages.engines.allowed import TokenSet
from stages.engines.requests import Completion


@dataclass
class TokenSequence:
    """A `TokenSequence` holds tokens in the order in which the model saw them. Only those it sampled carry loss."""

    prompt_ids: list[int]
    messages: list[Message] = field(default_factory=list)  # all that these tokens stand for
    response_ids: list[int] = field(default_factory=list)
    # These have an entry for each of `response_ids`.
    loss_mask: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the sampler's; 0 where it sampled nothing
    versions: list[int] = field(default_factory=list)
    temperatures: list[float] = field(default_factory=list)
    allowed: list[TokenSet | None] = field(default_factory=list)
    routed_experts: list[np.ndarray] = field(default_factory=list)  # of each turn's new positions

    def add_turn(self, before: list[int], completion: Completion, temperature: float) -> None:
        """Add a sampled turn, after the tokens that the template has written `before` it."""
        given, sampled = len(before), len(completion.ids)
        self.response_ids += before + completion.ids.tolist()
        self.loss_mask += [False] * given + [True] * sampled
        self.logprobs += [0.0] * given + completion.logprobs.tolist()
        self.versions += completion.versions[:1].tolist() * given + completion.versions.tolist()
        self.temperatures += [temperature or 1.0] * (given + sampled)
        self.allowed += [*[None] * given, *(completion.allowed or [None] * sampled)]
        if completion.routed_experts is not None:
            self.routed_experts.append(completion.routed_experts)

    @property
    def ids(self) -> list[int]:
        return self.prompt_ids + self.response_ids

    def pieces(self) -> list[tuple[list[int], bool]]:
        """Return the prompt, and then each stretch of tokens with whether it is trained on."""
        runs = groupby(zip(self.response_ids, self.loss_mask, strict=True), key=lambda pair: pair[1])
        return [(self.prompt_ids, False), *(([token for token, _ in run], trained) for trained, run in runs)]


@dataclass
class Trajectory:
    """A trajectory has one sequence, and one more for each time that an agent rewrote its history."""

    prompt: Prompt = field(default_factory=list)  # the messages before the first turn
    messages: list[Message] = field(default_factory=list)  # from the first turn on
    sequences: list[TokenSequence] = field(default_factory=list)
    response: str = ""  # the last turn's text
    open_reasoning: str = ""  # the tag with which the last turn's prompt had begun its reasoning
    transcript: list[dict[str, Any]] = field(default_factory=list)  # the text of each of the sequences' pieces
    limit: str = ""  # the setting that ended the rollout, if one did
    is_single_turn: bool = False  # if so, its task has no tools, and rewards see it as a plain response
    is_paused: bool = False  # if so, this only keeps the place of a partial rollout until a later round

    reward: float | None = None  # the environment's or the agent's
    environment: dict[str, str] = field(default_factory=dict)  # its attributes at the end, as Python literals
    error: str = ""  # why the reward is missing

    turns: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    malformed_calls: int = 0  # replies that began a call, which could not be parsed
    tool_seconds: float = 0.0
    context_tokens: int = 0  # of all the turns' contexts
    cached_tokens: int = 0  # among those

    @property
    def version(self) -> int:
        """Return the version of the weights that sampled the first token."""
        return self.sequences[0].versions[0] if self.sequences else 0
