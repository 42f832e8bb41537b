"""Continuous batching for turns, which join at any step and compute only the tokens that no earlier turn has."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from stages.backends.sampling.decoding import PackedDecoder, Prefilled
from stages.backends.sampling.kv_cache import KVCache
from stages.backends.sampling.prefix_cache import PrefixCache
from stages.engines.base import Meter
from stages.models.attention import AttentionOptions, attend_in_blocks
from stages.models.micro_batches import by_prompt


class TurnDecoder(PackedDecoder):
    """Its rows are the turns' tickets."""

    def __init__(self, cache: KVCache, meter: Meter, slots: int, longest: int, max_tokens: int) -> None:
        super().__init__(cache, meter, [], slots, longest, max_tokens)
        self.cached: dict[int, int] = {}  # for each row, the tokens of its context that were not computed for it
        self._sampled: dict[int, list[int]] = {}
        self._prefixes = PrefixCache(slots * longest)

    def make_room(self, tokens: int) -> None:
        """Lengthen the cache for a turn whose prompt, written by an environment or an agent, is longer than planned."""
        self.longest = max(self.longest, tokens)
        self.cache.lengthen(self.longest)

    def add(self, contexts: dict[int, np.ndarray], first: bool) -> None:
        self.prompts.update(contexts)
        self._sampled |= {row: [] for row in contexts}
        rows = list(contexts)
        families = [[rows[at] for at in members] for members in by_prompt(contexts.values())]
        if first:
            self.waiting.extendleft(reversed(families))
        else:
            self.waiting.extend(families)

    def advance(self, tokens: np.ndarray, going_on: np.ndarray) -> None:
        for slot, row in enumerate(self.rows.tolist()):
            if going_on[slot]:
                self._sampled[row].append(tokens[slot])
                continue
            ids = np.concatenate([self.prompts.pop(row), np.array(self._sampled.pop(row), np.int32)])
            self._prefixes.keep(ids, self.cache.states[:, :, slot, :, : len(ids)].clone())
        super().advance(tokens, going_on)

    def _compute(self, families: list[list[int]]) -> list[Prefilled]:
        contexts = [self.prompts[rows[0]] for rows in families]
        known = [self._prefixes.longest(context[:-1]) for context in contexts]  # the last token gives the logits
        starts = [0 if states is None else states.shape[3] for states in known]
        places = [np.arange(start, len(context)) for start, context in zip(starts, contexts, strict=True)]
        sizes, layers = list(map(len, places)), [list[Tensor]() for _ in contexts]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            outputs, news = [], torch.stack([key, value]).transpose(1, 2).split(sizes, dim=2)
            for queries, new, earlier, kept in zip(query.split(sizes), news, known, layers, strict=True):
                kept.append(states := new if earlier is None else torch.cat([earlier[layer], new], dim=2))
                attended = _attend(queries.transpose(0, 1)[None], states[:1], states[1:], options)
                outputs.append(attended[0].transpose(0, 1))
            return torch.cat(outputs)

        positions = np.concatenate(places)
        ids = np.concatenate([context[at] for context, at in zip(contexts, places, strict=True)])
        inputs = torch.tensor(np.stack([ids, positions]), dtype=torch.long, device=self.network.device)
        hidden = self.network.hidden(inputs[0], inputs[1], attend)
        self.network.flops.count(self.meter, len(ids), int(positions.sum()) + len(ids), 0)
        prefilled = []
        for rows, context, start, end, kept in zip(families, contexts, starts, np.cumsum(sizes), layers, strict=True):
            prefilled.append(Prefilled(torch.stack(kept), hidden[end - 1]))
            kept.clear()
            self._prefixes.keep(context, prefilled[-1].states)
            self.cached |= dict.fromkeys(rows, len(context)) | {rows[0]: start}
        return prefilled


def _attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """The queries are those of the last keys."""
    queries, keys = query.shape[2], key.shape[2]
    if not options.is_fused or options.hides_any_of(keys):
        return attend_in_blocks(query, key, value, [keys - queries], options)
    mask = causal_lower_right(queries, keys)
    return scaled_dot_product_attention(query, key, value, mask, scale=options.scale, enable_gqa=True)
