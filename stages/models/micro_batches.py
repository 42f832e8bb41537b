"""A `Splitter` cuts sequences into micro-batches, and deals them to replicas, by the data and the settings alone."""

from collections.abc import Hashable, Sequence

from stages.engines.inputs import ModelInput

# By device, in logits: how many exist at a time, and how many stay for the backward pass, which recomputes the rest.
LOGIT_CHUNK = {"cpu": 1 << 24} | dict.fromkeys(["cuda", "meta"], 1 << 27)
LOGITS_KEPT = {"cpu": 1 << 25} | dict.fromkeys(["cuda", "meta"], 1 << 29)


class Splitter:
    """A micro-batch exceeds `max_rows` or `max_tokens` only if it is a single set of `together`."""

    def __init__(self, sequences: Sequence[ModelInput], max_rows: int, max_tokens: int, packed: bool) -> None:
        self.max_rows, self.max_tokens, self.packed = max_rows, max_tokens, packed
        numbers: dict[Hashable, int] = {}
        self.prompts = [numbers.setdefault(one.cache_key, len(numbers)) for one in sequences]
        self.lengths = [(len(one.prompt), len(one.response)) for one in sequences]

    def tokens(self, members: list[int]) -> int:
        """Return a micro-batch's tokens. Packed, a shared prompt counts once. Padded, all count as the longest."""
        if not self.packed:
            return len(members) * max((sum(self.lengths[index]) for index in members), default=0)
        prompts = {self.prompts[index]: self.lengths[index][0] for index in members}
        return sum(prompts.values()) + sum(self.lengths[index][1] for index in members)

    def split(self, together: Sequence[Sequence[int]] | None = None, replicas: int = 1) -> list[list[list[int]]]:
        """Return each replica's micro-batches, as indices. The indices of each set in `together` are never parted."""
        together = [[index] for index in range(len(self.prompts))] if together is None else together
        families: dict[int, list[list[int]]] = {}
        for number, indices in enumerate(together):
            families.setdefault(self.prompts[indices[0]] if self.packed else number, []).append(list(indices))
        # A prompt's rows stay together too, but not beyond one replica's share.
        share = min(self.max_rows, -(-len(self.prompts) // replicas))
        units = [unit for family in families.values() for unit in self._fill(family, share)]
        shares: list[list[list[int]]] = [[] for _ in range(replicas)]
        loads = [0] * replicas
        for unit in sorted(units, key=self.tokens, reverse=True):
            lightest = loads.index(min(loads))
            shares[lightest].append(unit)
            loads[lightest] += self.tokens(unit)
        return [self._fill(units, self.max_rows) for units in shares]

    def _fill(self, units: list[list[int]], max_rows: int) -> list[list[int]]:
        micro_batches: list[list[int]] = []
        for unit in units:
            joined = micro_batches[-1] + unit if micro_batches else unit
            if micro_batches and len(joined) <= max_rows and self.tokens(joined) <= self.max_tokens:
                micro_batches[-1] = joined
            else:
                micro_batches.append(unit)
        return micro_batches
