"""`Pack` lays a micro-batch's sequences end to end, and `Padded` pads them to one length."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from stages.batch import indices_by_key
from stages.engines.inputs import ModelInput, PassTokens
from stages.internals.torch import flash_attention
from stages.models.attention import AttentionOptions, attend_in_blocks

SHARED_PREFIX_SAVES = 0.02  # the least share of tokens worth saving, since a shared prefix needs a slower mask
SPLIT_SAVES = 10_000  # the pairs of a query and a key that one more call of attention must save
Segment = tuple[np.ndarray, np.ndarray]  # the places of some tokens, and of those that they attend to


class Padded:
    """`Padded` pads on the right, where padding shifts no position."""

    def __init__(self, sequences: Sequence[ModelInput], device: str, pad: int) -> None:
        lengths = np.array([len(one.prompt) + len(one.response) for one in sequences])
        real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(real.shape, pad)
        ids[real] = np.concatenate([part for one in sequences for part in (one.prompt, one.response)])
        arrays = {"input_ids": ids, "attention_mask": real}
        self.inputs = {name: torch.tensor(array, dtype=torch.long, device=device) for name, array in arrays.items()}
        self.places = [number * real.shape[1] + np.arange(length) for number, length in enumerate(lengths)]
        self.size, self.tokens = real.size, int(lengths.sum())
        self.contents = PassTokens(sequences, self.places, list(map(np.arange, lengths)), self.size)
        self.attended = int((lengths * (lengths + 1) // 2).sum())


class Pack:
    """A `Pack` has no padding. Each distinct prompt is there once, and so is a prefix that all of them share.

    A trunk is that prefix, or the rest of a prompt, with its response if it has just one. A branch is one of several
    responses to a prompt.
    """

    def __init__(self, sequences: Sequence[ModelInput], device: str, cached: Sequence[int] = ()) -> None:
        """Leave out each sequence's first `cached` tokens. `attend` gets their keys after those of the pack."""
        self.places: list[np.ndarray] = [np.empty(0)] * len(sequences)  # of each one's tokens among the keys
        self.trunks: list[Segment] = []
        self.branches: list[Segment] = []
        self.size = 0
        if any(cached):
            families = [[number] for number in range(len(sequences))]  # each has cached keys of its own, even if equal
            ends = sum(map(len, sequences)) - sum(cached) + np.cumsum(cached)
            heads = [np.arange(end - length, end) for end, length in zip(ends, cached, strict=True)]
        else:
            families = indices_by_key(one.cache_key for one in sequences)
            prefix = self._take(_shared_prefix(sequences, [sequences[members[0]].prompt for members in families]))
            heads = [prefix] * len(families)
            if len(prefix):
                self.trunks.append((prefix, prefix))
        for members, head in zip(families, heads, strict=True):
            prompt = np.concatenate([head, self._take(len(sequences[members[0]].prompt) - len(head))])
            for number in members:
                response = self._take(len(sequences[number].response))
                self.places[number] = np.concatenate([prompt, response])
                if len(members) > 1 and len(response):
                    self.branches.append((response, self.places[number]))
            trunk = prompt if len(members) > 1 else self.places[members[0]]
            self.trunks.append((trunk[len(head) :], trunk))

        ids, positions = np.empty((2, self.size + sum(cached)), np.int64)
        for one, places in zip(sequences, self.places, strict=True):
            ids[places], positions[places] = np.concatenate([one.prompt, one.response]), np.arange(len(places))
        own = [places[places < self.size] for places in self.places]
        self.contents = PassTokens(sequences, own, [positions[places] for places in own], self.size)
        self.ids, self.positions = (torch.tensor(array[: self.size], device=device) for array in (ids, positions))
        self.tokens = self.size
        self.attended = int(positions[: self.size].sum()) + self.size  # pairs of a query and a key

    def _take(self, count: int) -> np.ndarray:
        self.size += count
        return np.arange(self.size - count, self.size)

    def attend(self, _layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return (self._flash if options.is_fused and has_flash(query) else self._padded)(query, key, value, options)

    @cached_property
    def _flash(self) -> "FlashAttention":
        return FlashAttention(self.trunks, self.branches, self.ids.device)

    @cached_property
    def _padded(self) -> "PaddedAttention":
        return PaddedAttention(self.trunks, self.branches, self.ids.device)


def _shared_prefix(sequences: Sequence[ModelInput], prompts: list[np.ndarray]) -> int:
    """Return the length of the `prompts`' common start, such as a system message. Each keeps a token of its own."""
    if any(one.extra_inputs for one in sequences):  # the same tokens may come with other inputs, such as other experts
        return 0
    longest = max(min(map(len, prompts)) - 1, 0)
    differs = np.ptp([prompt[:longest] for prompt in prompts], axis=0) > 0
    length = int(np.append(differs, True).argmax())
    tokens = sum(map(len, prompts)) + sum(len(one.response) for one in sequences)
    return length if (len(prompts) - 1) * length >= SHARED_PREFIX_SAVES * tokens else 0


def has_flash(query: Tensor) -> bool:
    if query.is_cpu or query.dtype != torch.bfloat16:
        return False
    capability = (9, 0) if query.is_meta else torch.cuda.get_device_capability()
    return flash_takes(query.shape[-1], capability)


def flash_takes(width: int, capability: tuple[int, int]) -> bool:
    """Return whether torch trains heads of `width` with FlashAttention on such a GPU, given that nothing drops out."""
    if capability < (8, 0) or width % 8 or width > 256:
        return False
    has_little_shared_memory = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    # On these GPUs torch refuses a backward pass for widths just above 192, though not for 256.
    return not (has_little_shared_memory and 192 < width <= 224)


class FlashAttention:
    """`FlashAttention` is one call of the varlen kernel. Its causal mask ends at the last key, as branches need."""

    def __init__(self, trunks: list[Segment], branches: list[Segment], device: torch.device) -> None:
        queries, keys = zip(*sorted(trunks + branches, key=lambda segment: segment[0][0]), strict=True)
        is_any_shared = sum(map(len, keys)) > sum(map(len, queries))
        self.keys = torch.tensor(np.concatenate(keys), device=device) if is_any_shared else None
        lengths = [[len(places) for places in side] for side in (queries, keys)]
        self.bounds = [torch.tensor(np.cumsum([0, *side]), dtype=torch.int32, device=device) for side in lengths]
        self.longest = [max(side) for side in lengths]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if self.keys is not None:
            key, value = key.index_select(0, self.keys), value.index_select(0, self.keys)
        window = options.window if options.hides_any_of(self.longest[1]) else None
        states = [state.contiguous() for state in (query, key, value)]
        return flash_attention(states, self.bounds, self.longest, options.scale, window)


class PaddedAttention:
    """`PaddedAttention` works on any device and dtype. It pads segments of similar size, for attention alone."""

    def __init__(self, trunks: list[Segment], branches: list[Segment], device: torch.device) -> None:
        parts = [part for segments in (trunks, branches) if segments for part in _by_size(segments)]
        self.batches = [_Batch(segments, device) for segments in parts]
        sources, offset = np.empty(sum(len(places) for places, _ in trunks + branches), np.int64), 0
        for segments, batch in zip(parts, self.batches, strict=True):
            for places, _ in segments:
                sources[places] = offset + np.arange(len(places))
                offset += batch.queries.shape[1]
        self.sources = torch.tensor(sources, device=device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        outputs = [batch.attend(query, key, value, options).transpose(1, 2).flatten(0, 1) for batch in self.batches]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self.sources)


def _by_size(segments: list[Segment]) -> list[list[Segment]]:
    """Split the large segments from the small where that saves the most padding, for as long as it saves enough."""
    rising = sorted(segments, key=lambda segment: len(segment[0]) * len(segment[1]))
    padded = np.maximum.accumulate([(len(queries), len(keys)) for queries, keys in rising]).prod(axis=1)
    saved = (padded[-1] - padded) * np.arange(1, len(rising) + 1)
    if saved.max() < SPLIT_SAVES:
        return [segments]
    cut = int(saved.argmax()) + 1
    return _by_size(rising[:cut]) + _by_size(rising[cut:])


class _Batch:
    """A `_Batch` pads segments to one length by repeating their last token."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        self.queries, self.keys = (torch.tensor(_padded(side), device=device) for side in zip(*segments, strict=True))
        self.firsts = [len(keys) - len(queries) for queries, keys in segments]
        self._last_keys = _padded([np.arange(len(keys) - len(queries), len(keys)) for queries, keys in segments])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        query, key, value = _gather(query, self.queries), _gather(key, self.keys), _gather(value, self.keys)
        if not options.is_fused or options.hides_any_of(key.shape[2]):
            return attend_in_blocks(query, key, value, self.firsts, options)
        mask = self._mask if any(self.firsts) else None
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=options.scale, enable_gqa=True
        )

    @cached_property
    def _mask(self) -> Tensor:
        last_keys = torch.tensor(self._last_keys, device=self.keys.device)
        return torch.arange(self.keys.shape[1], device=self.keys.device) <= last_keys[:, None, :, None]


def _gather(states: Tensor, places: Tensor) -> Tensor:
    return states.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)


def _padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    width = max(map(len, rows))
    return np.stack([row[np.minimum(np.arange(width), len(row) - 1)] for row in rows])
