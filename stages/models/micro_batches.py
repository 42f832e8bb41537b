"""Which rows go through the model together, and on which replica. A function of the data and the settings alone."""

from collections.abc import Hashable, Iterable, Sequence

from stages.engines.inputs import ModelInput

# By device, in logits: how many exist at a time, and how many stay for the backward pass, which recomputes the rest.
LOGIT_CHUNK = {"cpu": 1 << 24} | dict.fromkeys(["cuda", "meta"], 1 << 27)
LOGITS_KEPT = {"cpu": 1 << 25} | dict.fromkeys(["cuda", "meta"], 1 << 29)


def alike(keys: Iterable[Hashable]) -> list[list[int]]:
    """The row numbers of each distinct key, in order of first appearance."""
    members: dict[Hashable, list[int]] = {}
    for row, key in enumerate(keys):
        members.setdefault(key, []).append(row)
    return list(members.values())


class Splitter:
    """Cuts rows into micro-batches. One exceeds `max_rows` or `max_tokens` only if it is a single set of `together`."""

    def __init__(self, rows: Sequence[ModelInput], max_rows: int, max_tokens: int, packed: bool) -> None:
        self.max_rows, self.max_tokens, self.packed = max_rows, max_tokens, packed
        numbers: dict[Hashable, int] = {}
        self.prompts = [numbers.setdefault(row.cache_key, len(numbers)) for row in rows]
        self.lengths = [(len(row.prompt), len(row.response)) for row in rows]

    def tokens(self, members: list[int]) -> int:
        """What a micro-batch computes: packed, a shared prompt once; else every row as long as the longest."""
        if not self.packed:
            return len(members) * max((sum(self.lengths[row]) for row in members), default=0)
        prompts = {self.prompts[row]: self.lengths[row][0] for row in members}
        return sum(prompts.values()) + sum(self.lengths[row][1] for row in members)

    def split(self, together: Sequence[Sequence[int]] | None = None, replicas: int = 1) -> list[list[list[int]]]:
        """For each replica, its micro-batches. Each set of rows in `together` is indivisible; by default, each row."""
        together = [[row] for row in range(len(self.prompts))] if together is None else together
        families: dict[int, list[list[int]]] = {}
        for number, rows in enumerate(together):
            families.setdefault(self.prompts[rows[0]] if self.packed else number, []).append(list(rows))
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
