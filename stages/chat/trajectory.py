"""One sample of several turns: its tokens, its messages and its reward."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from stages.chat import Message


@dataclass
class TokenRow:
    """One sequence as the model saw it. Only the tokens that it sampled carry loss."""

    prompt_ids: list[int]
    messages: list[Message] = field(default_factory=list)  # all that these tokens stand for
    response_ids: list[int] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the sampler's; 0 where it sampled nothing

    def add(self, ids: list[int], logprobs: list[float] | None = None) -> None:
        self.response_ids += ids
        self.loss_mask += [logprobs is not None] * len(ids)
        self.logprobs += [0.0] * len(ids) if logprobs is None else logprobs

    @property
    def ids(self) -> list[int]:
        return self.prompt_ids + self.response_ids

    def pieces(self) -> list[tuple[list[int], bool]]:
        """Its prompt, and then each stretch of tokens with whether it is trained on."""
        runs = groupby(zip(self.response_ids, self.loss_mask, strict=True), key=lambda pair: pair[1])
        return [(self.prompt_ids, False), *(([token for token, _ in run], trained) for trained, run in runs)]


@dataclass
class Trajectory:
    """It has one row, and one more for each time that an agent rewrote its history."""

    prompt: list[Message] = field(default_factory=list)  # before the first turn
    messages: list[Message] = field(default_factory=list)  # from the first turn on
    rows: list[TokenRow] = field(default_factory=list)
    response: str = ""  # the last turn's text
    open_reasoning: str = ""  # the tag with which its prompt had begun that turn's reasoning
    transcript: list[dict[str, Any]] = field(default_factory=list)  # the text of each of the rows' pieces
    version: int = 0  # of the weights that sampled it
    limit: str = ""  # the setting that ended it, if one did

    reward: float | None = None  # the environment's or the agent's
    environment: dict[str, str] = field(default_factory=dict)  # its attributes at the end, as Python literals
    error: str = ""  # why its reward is missing

    turns: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    tool_seconds: float = 0.0
    context_tokens: int = 0  # of all its turns' contexts
    cached_tokens: int = 0  # among those

    @property
    def tokens(self) -> int:
        return sum(len(row.prompt_ids) + len(row.response_ids) for row in self.rows)
