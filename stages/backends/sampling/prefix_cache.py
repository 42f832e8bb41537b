"""A `PrefixCache` keeps the keys and values of earlier turns while their rollouts wait for tools."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from stages.engines.inputs import ModelInput


@dataclass(frozen=True)
class Prefix:
    input: ModelInput  # its prompt begins with the tokens that `states` are of
    states: Tensor  # [layers, key or value, heads, tokens, width]
    experts: np.ndarray | None = None  # the experts that the sampler chose for those tokens

    def __len__(self) -> int:
        return self.states.shape[3]


class PrefixCache:
    """A `PrefixCache` keeps states while rollouts wait for tools. It matches by tokens, and drops the least recent."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # in tokens
        self._entries: list[Prefix] = []

    def longest(self, context: ModelInput) -> Prefix | None:
        """Return the longest kept beginning of a prompt. It never has the last token, which gives the logits."""
        shared = [min(_shared(entry.input, context), len(context) - 1) for entry in self._entries]
        if not any(shared):
            return None
        entry, length = self._entries.pop(int(np.argmax(shared))), max(shared)
        self._entries.append(entry)
        experts = None if entry.experts is None else entry.experts[:length]
        return Prefix(entry.input, entry.states[..., :length, :], experts)

    def keep(self, prefix: Prefix) -> None:
        self._entries = [entry for entry in self._entries if _shared(entry.input, prefix.input) < len(entry)]
        self._entries.append(prefix)
        held = sum(map(len, self._entries))
        while held > self.capacity:
            held -= len(self._entries.pop(0))


def _shared(one: ModelInput, other: ModelInput) -> int:
    if one.cache_key[1] != other.cache_key[1]:
        return 0
    length = min(len(one.prompt), len(other.prompt))
    differs = one.prompt[:length] != other.prompt[:length]
    return int(differs.argmax()) if differs.any() else length
