"""This module splits one model's work over ranks: by its tensors, by its experts, or by a micro-batch's tokens."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.distributed.groups import all_sum, all_to_all, consecutive_group


class TokenShare:
    """A `TokenShare` is one rank's slice of `tokens` under sequence parallelism. The last ones may end in padding."""

    def __init__(self, tokens: int, rank: int, ranks: int) -> None:
        self.tokens, self.rank, self.ranks = tokens, rank % ranks, ranks
        self.length = math.ceil(tokens / ranks)
        self.start = self.rank * self.length
        self.group = consecutive_group(ranks) if ranks > 1 else None

    def of(self, values: Tensor, padding: int = 0) -> Tensor:
        return self._padded(values, padding)[self.start : self.start + self.length]

    def own(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the `places` that lie in this slice, and where in it they lie."""
        numbers = np.flatnonzero((places >= self.start) & (places < self.start + self.length))
        return numbers, places[numbers] - self.start

    def summed(self, tensor: Tensor) -> Tensor:
        return tensor if self.group is None else all_sum(tensor, self.group)

    def joined(self, part: Tensor, numbers: Tensor, count: int, dim: int) -> Tensor:
        """Join all ranks' results into `count` along `dim`. This rank's `part` has those at `numbers`."""
        if self.group is None:
            return part
        shape = [count if axis == dim else size for axis, size in enumerate(part.shape)]
        return self.summed(part.new_zeros(shape).index_copy(dim, numbers, part))

    def attention(self, attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Wrap `attend`, so that in attention each rank has all the tokens of some of the heads."""
        return attend if self.group is None else partial(self._attend, attend)

    def _attend(
        self, attend: Callable[..., Tensor], layer: int, query: Tensor, key: Tensor, value: Tensor, options: Any
    ) -> Tensor:
        if (copies := math.lcm(key.shape[1], self.ranks) // key.shape[1]) > 1:  # so that each rank gets whole heads
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        by_rank = [state.unflatten(1, (self.ranks, -1)).transpose(0, 1) for state in (query, key, value)]
        whole = all_to_all(torch.cat(by_rank, dim=2), self.group).flatten(0, 1)[: self.tokens]
        if options.sinks is not None:
            options = replace(options, sinks=options.sinks.chunk(self.ranks)[self.rank])
        output = attend(layer, *whole.split([state.shape[2] for state in by_rank], dim=1), options)
        by_head = all_to_all(self._padded(output).unflatten(0, (self.ranks, -1)), self.group)
        return by_head.transpose(0, 1).flatten(1, 2)

    def _padded(self, values: Tensor, padding: int = 0) -> Tensor:
        missing = self.length * self.ranks - self.tokens
        return torch.cat([values, values.new_full((missing, *values.shape[1:]), padding)]) if missing else values
