"""A decoding step's attention on a CPU, with each group's prompt read from one of its slots and not from all."""

import numpy as np
import torch
from torch import Tensor

from stages.internals.torch import cpu_attention

CALL_COSTS = 1024  # the tokens that could be read in the time that one more call of attention takes


class SharedPrompts:
    """`SharedPrompts` decodes on a CPU, reading each prompt from one slot only, up to the shortest one's length."""

    def __init__(self, prompts: np.ndarray, lengths: np.ndarray) -> None:
        """`prompts` has a number that identifies each slot's prompt, and `lengths` has that prompt's length."""
        _, firsts, sizes = np.unique(prompts, return_index=True, return_counts=True)
        self._firsts, self._sizes, self._length = firsts.tolist(), sizes.tolist(), int(lengths.min())
        self.pays = (len(prompts) - len(firsts)) * self._length >= CALL_COSTS * (len(firsts) + 1)
        self._order = torch.tensor(np.argsort(prompts, kind="stable"))
        self._places = self._order.argsort()

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
        """Attend to the prompt and the rest apart, and weigh the two. States are [rows, heads, tokens, width]."""
        cut = self._length
        own, own_log_sum = cpu_attention(query, keys[:, :, cut:], values[:, :, cut:], mask[..., cut:], scale)
        by_prompt = query.index_select(0, self._order).transpose(0, 1).split(self._sizes, dim=1)
        parts = [
            cpu_attention(rows.flatten(1, 2)[None], keys[None, slot, :, :cut], values[None, slot, :, :cut], None, scale)
            for rows, slot in zip(by_prompt, self._firsts, strict=True)
        ]
        shared, log_sum = (
            torch.cat(side, dim=2)[0].unflatten(1, (len(query), -1)).transpose(0, 1).index_select(0, self._places)
            for side in zip(*parts, strict=True)
        )
        weight = torch.sigmoid(log_sum - own_log_sum)[..., None]
        return own.float().lerp(shared.float(), weight).to(query.dtype)
