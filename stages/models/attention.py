"""This module computes attention for packed sequences. transformers runs the layers, and calls an `Attend` in each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from stages.models.kernels import recomputed
from stages.uploads import upload

ATTENTION = "rota"
SCORES_AT_ONCE = {"cpu": 1 << 22} | dict.fromkeys(["cuda", "meta"], 1 << 27)  # without a fused kernel
POSITIONS = ("position_ids", "cache_position")  # tensors that a layer passes on, and that attention has no use for


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None = None  # how many tokens a query sees, its own included
    cap: float | None = None  # the soft cap that tanh puts on the scores
    sinks: Tensor | None = None  # [heads]: one more score in the softmax, which has no value

    @property
    def is_fused(self) -> bool:
        """Return whether torch's fused kernels support these options."""
        return not self.cap and self.sinks is None

    def hides_any_of(self, keys: int) -> bool:
        return self.window is not None and keys > self.window


# From a layer's number and its query, key and value, each [tokens, heads, width], to its output.
Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionOptions], Tensor]


def _delegate(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, given in (("attention_mask", attention_mask), *others.items()):
        if torch.is_tensor(given) and name not in POSITIONS:
            raise NotImplementedError(f"its attention takes '{name}'")
    query, key, value = (state[0].transpose(0, 1) for state in (query, key, value))
    width = value.shape[-1]
    if width < key.shape[-1]:  # latent attention; the kernels and the cache want one width
        value = pad(value, (0, key.shape[-1] - width))
    sinks = None if s_aux is None else s_aux.clone()  # ZeRO-3 empties the parameter before the backward pass
    options = AttentionOptions(scaling or key.shape[-1] ** -0.5, sliding_window or None, softcap, sinks)
    return attend(layer.layer_idx, query, key, value, options)[None, ..., :width], None


AttentionInterface.register(ATTENTION, _delegate)


def visible(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """Return the causal mask [rows, 1, queries, keys], from positions of shape [rows, queries] and [keys]."""
    behind = query_positions[:, None, :, None] - key_positions
    return (behind >= 0) if window is None else (behind >= 0) & (behind < window)


def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, firsts: list[int], options: AttentionOptions) -> Tensor:
    """Compute causal attention with any options, a block of queries at a time, so as never to hold all scores.

    The states are [rows, heads, tokens, width]. In each row the first query has its place of `firsts` among the keys.
    """
    rows, heads, queries, _ = query.shape
    keys, device = key.shape[2], query.device
    reach = min(keys, 2 * options.window + max(firsts) - min(firsts)) if options.window else keys
    block = max(1, min(SCORES_AT_ONCE[device.type] // (rows * heads * reach), max(options.window or queries, 128)))
    positions = upload(firsts, device)[:, None] + torch.arange(queries, device=device)
    positions = positions.clamp(max=keys - 1)  # a padding query stands at the last key: seeing nothing would give NaN

    def one_block(query: Tensor, start: int) -> Tensor:
        first = max(0, min(min(firsts) + start, keys - 1) - (options.window or keys) + 1)
        seen = slice(first, min(keys, max(firsts) + start + block))
        key_positions = torch.arange(seen.start, seen.stop, device=device)
        mask = visible(positions[:, start : start + block], key_positions, options.window)
        return masked_attention(query, key[:, :, seen], value[:, :, seen], mask, options)

    if queries <= block:
        return one_block(query, 0)
    blocks = enumerate(query.split(block, dim=2))
    return torch.cat([recomputed(one_block, part, number * block) for number, part in blocks], dim=2)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    if options.is_fused:
        return scaled_dot_product_attention(query, key, value, mask, scale=options.scale, enable_gqa=True)
    # The query heads of one key head stand in for more queries, so that its keys are not copied.
    grouped = query.reshape(*key.shape[:2], -1, query.shape[-1])
    scores = (grouped @ key.mT).view(*query.shape[:3], -1).float() * options.scale
    if options.cap:
        scores = options.cap * torch.tanh(scores / options.cap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return (weights.reshape(*grouped.shape[:3], -1) @ value).view(query.shape)
