"""Attention over packed rows. transformers runs the layers, and hands each one's attention to the caller."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from stages.internals.torch import flash_attention
from stages.models.micro_batches import Row, by_prompt

ATTENTION = "rota"

# From a layer's number, its query, key and value, each [tokens, heads, width], and the scale, to its output.
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def _delegate(layer: Any, *states: Tensor, attend: Attend, scaling: float, **_: Any) -> tuple[Tensor, None]:
    query, key, value = (state[0].transpose(0, 1) for state in states[:3])
    return attend(layer.layer_idx, query, key, value, scaling)[None], None


AttentionInterface.register(ATTENTION, _delegate)


class Pack:
    """Rows end to end with no padding, and each distinct prompt once.

    A trunk is a prompt, with its response if it has just one. A branch is one of several responses to a trunk.
    """

    def __init__(self, rows: Sequence[Row], device: str) -> None:
        self.places: list[np.ndarray] = [np.empty(0)] * len(rows)  # of each row's tokens in the pack
        # Each as the places of its tokens, and of those that they attend to.
        self.trunks: list[tuple[np.ndarray, np.ndarray]] = []
        self.branches: list[tuple[np.ndarray, np.ndarray]] = []
        self.size = 0
        for members in by_prompt(row.prompt for row in rows):
            prompt = self._take(len(rows[members[0]].prompt))
            for number in members:
                response = self._take(len(rows[number].response))
                self.places[number] = np.concatenate([prompt, response])
                if len(members) > 1 and len(response):
                    self.branches.append((response, self.places[number]))
            trunk = prompt if len(members) > 1 else self.places[members[0]]
            self.trunks.append((trunk, trunk))

        ids, positions = np.empty((2, self.size), np.int64)
        for row, places in zip(rows, self.places, strict=True):
            ids[places], positions[places] = np.concatenate([row.prompt, row.response]), np.arange(len(places))
        self.ids, self.positions = torch.tensor(ids, device=device), torch.tensor(positions, device=device)
        self.attended = int(positions.sum()) + self.size  # pairs of a query and a key
        self._attention: Callable[..., Tensor] | None = None

    def _take(self, count: int) -> np.ndarray:
        self.size += count
        return np.arange(self.size - count, self.size)

    def attend(self, _layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._attention is None:
            self._attention = (FlashAttention if has_flash(query) else PaddedAttention)(self, query.device)
        return self._attention(query, key, value, scale)


def has_flash(query: Tensor) -> bool:
    suits = query.is_cuda and query.dtype == torch.bfloat16 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 192
    return suits and torch.cuda.get_device_capability()[0] >= 8


class FlashAttention:
    """One call of the variable-length kernel. Its causal mask ends at the last key, which is what a branch needs."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        queries, keys = zip(*sorted(pack.trunks + pack.branches, key=lambda segment: segment[0][0]), strict=True)
        self.keys = torch.tensor(np.concatenate(keys), device=device) if pack.branches else None
        lengths = [[len(places) for places in side] for side in (queries, keys)]
        self.bounds = [torch.tensor(np.cumsum([0, *side]), dtype=torch.int32, device=device) for side in lengths]
        self.longest = [max(side) for side in lengths]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self.keys is not None:
            key, value = key.index_select(0, self.keys), value.index_select(0, self.keys)
        return flash_attention([state.contiguous() for state in (query, key, value)], self.bounds, self.longest, scale)


class PaddedAttention:
    """For any device and dtype: trunks in one padded batch, branches in another. Only attention sees the padding."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self.batches: list[tuple[Tensor, Tensor, Tensor | None]] = []
        sources, offset = np.empty(pack.size, np.int64), 0
        for segments in filter(None, (pack.trunks, pack.branches)):
            queries, keys = (torch.tensor(_padded(side), device=device) for side in zip(*segments, strict=True))
            # Places rise along a row, and padding repeats the last, so a mask needs the lengths as well.
            lengths = torch.tensor([len(places) for _, places in segments], device=device)
            real = torch.arange(keys.shape[1], device=device) < lengths[:, None]
            mask = (keys[:, None, None] <= queries[:, None, :, None]) & real[:, None, None] if offset else None
            self.batches.append((queries, keys, mask))
            for places, _ in segments:
                sources[places] = offset + np.arange(len(places))
                offset += queries.shape[1]
        self.sources = torch.tensor(sources, device=device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        outputs = []
        for queries, keys, mask in self.batches:
            states = _gather(query, queries), _gather(key, keys), _gather(value, keys)
            output = scaled_dot_product_attention(*states, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self.sources)


def _gather(states: Tensor, places: Tensor) -> Tensor:
    return states.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)


def _padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    width = max(map(len, rows))
    return np.stack([row[np.minimum(np.arange(width), len(row) - 1)] for row in rows])
