"""The column `allowed` holds the set that each response token was drawn from, under top-p, top-k or a grammar.

A sample's row is a sequence of int32 runs: `first, count, size, *ids`. The `count` tokens of the response from `first`
on were drawn from the `size` ids, or with a negative `size` from all but them. A token in no run had no restriction.
Rows can therefore be joined end to end, and a long string under a grammar costs one run.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

HEADER = 3  # first, count and size


class TokenSet(NamedTuple):
    ids: np.ndarray
    is_complement: bool = False  # the set has every token but `ids`

    @classmethod
    def of(cls, mask: np.ndarray) -> "TokenSet":
        """Return the shorter description of a boolean mask over the vocabulary."""
        is_complement = 2 * int(np.count_nonzero(mask)) > len(mask)
        return cls(np.flatnonzero(mask != is_complement).astype(np.int32), is_complement)


def encode_sets(sets: Sequence[TokenSet | None], first: int = 0) -> np.ndarray:
    """Return the runs for the response tokens from `first` on."""
    runs: list[np.ndarray] = []
    for position, tokens in enumerate(sets, first):
        if tokens is None or not len(tokens.ids):
            continue
        size = -len(tokens.ids) if tokens.is_complement else len(tokens.ids)
        run = np.concatenate([[position, 1, size], tokens.ids]).astype(np.int32)
        follows_a_run = bool(runs) and runs[-1][0] + runs[-1][1] == position
        if follows_a_run and np.array_equal(runs[-1][2:], run[2:]):
            runs[-1][1] += 1
        else:
            runs.append(run)
    return np.concatenate([np.zeros(0, np.int32), *runs])


def decode_sets(runs: np.ndarray, length: int) -> list[TokenSet | None]:
    """Return the set of each of a response's `length` tokens."""
    sets: list[TokenSet | None] = [None] * length
    start = 0
    while start < len(runs):
        first, count, size = runs[start : start + HEADER].tolist()
        end = start + HEADER + abs(size)
        sets[first : first + count] = [TokenSet(runs[start + HEADER : end], size < 0)] * count
        start = end
    return sets[:length]
