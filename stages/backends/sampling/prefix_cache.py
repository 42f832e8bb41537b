"""The keys and values of earlier turns, kept while their rollouts wait for tools."""

import numpy as np
from torch import Tensor


class PrefixCache:
    """It is searched by tokens, so a prompt that rollouts share is found too. The least recently used go first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity  # in tokens
        self._entries: list[tuple[np.ndarray, Tensor]] = []  # [layers, key or value, heads, tokens, width]

    def longest(self, ids: np.ndarray) -> Tensor | None:
        """The states of as many of the first `ids` as it has."""
        shared = [_shared(known, ids) for known, _ in self._entries]
        if not any(shared):
            return None
        self._entries.append(self._entries.pop(int(np.argmax(shared))))
        return self._entries[-1][1][..., : max(shared), :]

    def keep(self, ids: np.ndarray, states: Tensor) -> None:
        self._entries = [entry for entry in self._entries if _shared(entry[0], ids) < len(entry[0])]
        self._entries.append((ids, states))
        held = sum(len(known) for known, _ in self._entries)
        while held > self._capacity:
            held -= len(self._entries.pop(0)[0])


def _shared(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
