"""A `PrefixTree` finds, for each sequence of a forward pass, the start that an earlier one has already computed."""

from bisect import bisect
from typing import NamedTuple

import numpy as np

from stages.engines.inputs import INPUT_COLUMNS, ModelInput

# Sharing needs a copy of the keys and, without FlashAttention, a slower mask, which a few tokens do not pay for.
LEAST_SHARED = 0.02  # of a sequence's tokens


class _Path(NamedTuple):
    steps: bytes  # each token's id and inputs, in equally many bytes
    number: int


class PrefixTree:
    """Two sequences share a token if it, all tokens before it and all inputs that come with them are equal.

    The tree is kept as its sorted paths, since the longest common start of a new one is with a neighbour in that order.
    """

    def __init__(self) -> None:
        self._roots: dict[bytes, list[_Path]] = {}
        self._count = 0

    def add(self, sequence: ModelInput) -> tuple[int, int]:
        """Return the number of an earlier sequence, and how many of its first tokens `sequence` shares."""
        root, steps = _root_and_steps(sequence)
        paths, new = self._roots.setdefault(root, []), _Path(steps.tobytes(), self._count)
        place = bisect(paths, new)
        neighbours = paths[max(place - 1, 0) : place + 1]
        common = [
            (common_start(steps.ravel(), np.frombuffer(path.steps, np.uint8)) // steps.shape[1], path.number)
            for path in neighbours
        ]
        paths.insert(place, new)
        self._count += 1
        length, number = max(common, default=(0, 0))
        # An equal prompt is always shared, since micro-batches are cut and planned on that.
        return number, length if length >= min(len(sequence.prompt), LEAST_SHARED * len(sequence)) else 0


def _root_and_steps(sequence: ModelInput) -> tuple[bytes, np.ndarray]:
    """Return the bytes of what holds for the whole sequence, and as [tokens, bytes] what comes with each token."""
    ids = sequence.keyed_ids.astype(np.int64)
    root = b""
    steps: list[np.ndarray] = [ids[:, None].view(np.uint8)]
    for name, column in INPUT_COLUMNS.items():
        if getattr(sequence, name) is None or column.per in ("response", "span"):
            continue
        values: np.ndarray = np.ascontiguousarray(getattr(sequence, name), column.dtype)
        if column.per == "sample":
            root += repr((name, values.shape)).encode() + values.tobytes()
        else:
            root += repr((name, values.shape[1:])).encode()
            known = values[: len(ids)]
            padded = np.zeros((len(ids), *values.shape[1:]), values.dtype)
            padded[: len(known)] = known
            is_known = np.arange(len(ids)) < len(known)
            steps += [padded.reshape(len(ids), -1).view(np.uint8), is_known[:, None].view(np.uint8)]
    return root, np.hstack(steps)


def common_start(one: np.ndarray, other: np.ndarray) -> int:
    """Return how many of their first values two arrays have in common."""
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
