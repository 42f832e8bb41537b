"""`Pack` lays a micro-batch's sequences end to end, and `Padded` pads them to one length."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from stages.engines.inputs import ModelInput, PassTokens
from stages.images.spans import each_span
from stages.internals.torch import flash_attention
from stages.models.attention import AttentionOptions, attend_in_blocks, masked_attention
from stages.models.prefix_tree import PrefixTree
from stages.uploads import upload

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
        self.inputs = {name: upload(array, device, torch.long) for name, array in arrays.items()}
        self.places = [number * real.shape[1] + np.arange(length) for number, length in enumerate(lengths)]
        self.size, self.tokens = real.size, int(lengths.sum())
        self.contents = PassTokens(sequences, self.places, list(map(np.arange, lengths)), self.size)
        self.attended = int((lengths * (lengths + 1) // 2).sum())


class Pack:
    """A `Pack` has no padding, and holds once each start that its sequences have in common.

    A sequence adds the tokens that no earlier one had. They are a segment, which attends to the whole sequence.
    """

    def __init__(
        self, sequences: Sequence[ModelInput], device: str, cached: Sequence[int] = (), bidirectional: bool = False
    ) -> None:
        """Leave out each sequence's first `cached` tokens. `attend` gets their keys after those of the pack.

        With `bidirectional`, the tokens of an image also see its later ones.
        """
        self.places: list[np.ndarray] = []  # of each one's tokens among the keys
        self.segments: list[Segment] = []
        self.size = 0
        if any(cached):  # each has cached keys of its own, even if they are equal
            ends = sum(map(len, sequences)) - sum(cached) + np.cumsum(cached)
            for one, end, length in zip(sequences, ends, cached, strict=True):
                self.places.append(self._extended(np.arange(end - length, end), len(one)))
        else:
            tree = PrefixTree()
            starts = [tree.add(one) for one in sequences]
            first_of_groups = {earlier for earlier, length in starts if length >= len(sequences[earlier].prompt)}
            for number, (one, (earlier, length)) in enumerate(zip(sequences, starts, strict=True)):
                known = self.places[earlier][:length] if length else np.arange(0)
                if number in first_of_groups:  # its response is then attended to beside the others, which are as long
                    known = self._extended(known, len(one.prompt))
                self.places.append(self._extended(known, len(one)))

        ids, positions = np.empty((2, self.size + sum(cached)), np.int64)
        for one, places in zip(sequences, self.places, strict=True):
            ids[places], positions[places] = np.concatenate([one.prompt, one.response]), np.arange(len(places))
        own = [places[places < self.size] for places in self.places]
        self.contents = PassTokens(sequences, own, [positions[places] for places in own], self.size)
        self.ids, self.positions = (upload(array[: self.size], device) for array in (ids, positions))
        self.tokens = self.size
        self.attended = int(positions[: self.size].sum()) + self.size  # pairs of a query and a key
        images = {
            places[span.start]: (places[span.start : span.stop], places[: span.stop])
            for one, places in zip(sequences, self.places, strict=True)
            for span in each_span(one.image_spans if bidirectional else None)
            if places[span.start] < self.size
        }
        self._images = ImageAttention(list(images.values()), self.ids.device) if images else None

    def _extended(self, known: np.ndarray, length: int) -> np.ndarray:
        """Add the segment that brings the places `known` to `length` tokens, and return them all."""
        new = np.arange(self.size, self.size + length - len(known))
        places = np.concatenate([known, new])
        self.size += len(new)
        if len(new):
            self.segments.append((new, places))
        return places

    def attend(self, _layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        causal = (self._flash if options.is_fused and has_flash(query) else self._padded)(query, key, value, options)
        return self._images(causal, query, key, value, options) if self._images else causal

    @cached_property
    def _flash(self) -> "FlashAttention":
        return FlashAttention(self.segments, self.ids.device)

    @cached_property
    def _padded(self) -> "PaddedAttention":
        return PaddedAttention(self.segments, self.ids.device)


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
    """`FlashAttention` is one call of the varlen kernel. Its causal mask ends at the last key, as a segment needs."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        queries, keys = zip(*segments, strict=True)
        is_any_shared = sum(map(len, keys)) > sum(map(len, queries))
        self.keys = upload(np.concatenate(keys), device) if is_any_shared else None
        lengths = [[len(places) for places in side] for side in (queries, keys)]
        self.bounds = [upload(np.cumsum([0, *side]), device, torch.int32) for side in lengths]
        self.longest = [max(side) for side in lengths]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if self.keys is not None:
            key, value = key.index_select(0, self.keys), value.index_select(0, self.keys)
        window = options.window if options.hides_any_of(self.longest[1]) else None
        states = [state.contiguous() for state in (query, key, value)]
        return flash_attention(states, self.bounds, self.longest, options.scale, window)


class PaddedAttention:
    """`PaddedAttention` works on any device and dtype. It pads segments of similar size, for attention alone."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        # Segments that share nothing need no mask, so they go apart.
        whole = [(queries, keys) for queries, keys in segments if len(queries) == len(keys)]
        branches = [(queries, keys) for queries, keys in segments if len(queries) < len(keys)]
        parts = [part for kind in (whole, branches) if kind for part in _by_size(kind)]
        self.batches = [_Batch(part, device) for part in parts]
        sources, offset = np.empty(sum(len(places) for places, _ in segments), np.int64), 0
        for part, batch in zip(parts, self.batches, strict=True):
            for places, _ in part:
                sources[places] = offset + np.arange(len(places))
                offset += batch.queries.shape[1]
        self.sources = upload(sources, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        outputs = [batch.attend(query, key, value, options).transpose(1, 2).flatten(0, 1) for batch in self.batches]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self.sources)


class ImageAttention:
    """`ImageAttention` computes the images' tokens again, each with all the keys up to the end of its image."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        self.segments = [(upload(queries, device), upload(keys, device)) for queries, keys in segments]
        self.places = torch.cat([queries for queries, _ in self.segments])

    def __call__(self, causal: Tensor, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        outputs = []
        for queries, keys in self.segments:
            window = options.window or len(keys)
            keys = keys[-(len(queries) + window - 1) :]
            positions = torch.arange(len(keys), device=keys.device)
            mask = positions > positions[-len(queries) :, None] - window  # a window hides only what lies behind
            states = _gather(query, queries[None]), _gather(key, keys[None]), _gather(value, keys[None])
            outputs.append(masked_attention(*states, mask, options)[0].transpose(0, 1))
        return causal.index_copy(0, self.places, torch.cat(outputs))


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
        self.queries, self.keys = (upload(_padded(side), device) for side in zip(*segments, strict=True))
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
        last_keys = upload(self._last_keys, self.keys.device)
        return torch.arange(self.keys.shape[1], device=self.keys.device) <= last_keys[:, None, :, None]


def _gather(states: Tensor, places: Tensor) -> Tensor:
    return states.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)


def _padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    width = max(map(len, rows))
    return np.stack([row[np.minimum(np.arange(width), len(row) - 1)] for row in rows])
