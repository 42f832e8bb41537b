"""A generator turns each `Request` into a `Completion`: a whole response, a part of one, or an agent's turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conf.schema import SamplingConfig
from stages.engines.allowed import TokenSet
from stages.engines.inputs import ModelInput

UNFINISHED = "unfinished"  # the `finish_reason` of a partial rollout that goes on in the next round
TOKEN_VERSIONS = "token_versions"  # the column of partial rollouts that has the weights behind each token


@dataclass(frozen=True)
class Request:
    """A `Request` asks for up to `max_tokens` more tokens of `input.response`, which is empty unless it was begun."""

    input: ModelInput
    max_tokens: int
    seed: int  # with a token's place in the response, it alone decides that token's random draw
    sampling: SamplingConfig  # its temperature, top-p, top-k, stop strings and `ignore_eos`
    grammar: str | None = None  # in llguidance's Lark syntax. It needs an empty `input.response`
    # The tokens of the input that the sample's earlier requests have run through the model: all but their last.
    seen: int = 0
    records_sets: bool = False  # whether the completion has `allowed`, and log-probabilities within those sets
    # In a rollout of several turns, what `input` and `grammar` were made from, for a generator that takes no tokens.
    messages: Sequence[dict[str, Any]] = ()
    constraint: Any = None
    turn_tokens: int | None = None  # the limit of a turn that is streamed in parts. Such a generator gives it whole

    def after(self, ids: np.ndarray) -> "Request":
        """Return the request for the rest of the response, once `ids` have been sampled."""
        begun = replace(self.input, response=np.concatenate([self.input.response, ids]))
        return replace(self, input=begun, max_tokens=self.max_tokens - len(ids), seen=len(begun) - 1)

    @property
    def truncates(self) -> bool:
        """Return whether top-p or top-k sampling is on."""
        return self.sampling.temperature > 0 and (self.sampling.top_p < 1 or self.sampling.top_k > 0)


@dataclass(frozen=True)
class Completion:
    ids: np.ndarray  # int32, with the stop token if one was sampled
    logprobs: np.ndarray  # float32, at the temperature (1 when greedy)
    stopped: bool  # whether it ended at a stop token or string, and not at `max_tokens`
    versions: np.ndarray  # for each token, the weights that sampled it
    cached_tokens: int = 0  # the input tokens that came from a cache
    allowed: Sequence[TokenSet | None] = ()  # for each token, with `records_sets`, if its draw was narrowed
    # With `algorithm.replay_routing`: the experts of the positions from `Request.seen` up to the last token but one.
    routed_experts: np.ndarray | None = None

    @classmethod
    def joined(cls, parts: Sequence["Completion"]) -> "Completion":
        """Return the completion of a request that was answered in `parts`, each of which goes on from the last."""
        ids, logprobs, versions = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("ids", "logprobs", "versions")
        )
        allowed = [tokens for part in parts for tokens in part.allowed]
        routed = [part.routed_experts for part in parts if part.routed_experts is not None]
        experts = np.concatenate(routed) if routed else None
        return cls(ids, logprobs, parts[-1].stopped, versions, parts[0].cached_tokens, allowed, experts)
