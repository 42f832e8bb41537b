"""Which rows go through the model together, and on which replica. A function of the data and the settings alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stages.batch import Batch


@dataclass(frozen=True)
class Row:
    prompt: np.ndarray
    response: np.ndarray

    @property
    def prompt_key(self) -> bytes:
        return self.prompt.tobytes()


def rows_of(batch: Batch) -> list[Row]:
    rows = [Row(*pair) for pair in zip(batch["prompt_ids"], batch["response_ids"], strict=True)] if len(batch) else []
    if any(not len(row.prompt) for row in rows):
        raise ValueError("a prompt has no tokens, so nothing predicts the first token of its response")
    return rows


class Splitter:
    """Cuts rows into passes of at most `max_rows` and `max_tokens`. What may not be parted goes over the limits."""

    def __init__(self, rows: Sequence[Row], max_rows: int, max_tokens: int, packed: bool) -> None:
        self.max_rows, self.max_tokens, self.packed = max_rows, max_tokens, packed
        numbers: dict[bytes, int] = {}
        self.prompts = [numbers.setdefault(row.prompt_key, len(numbers)) for row in rows]
        self.lengths = [(len(row.prompt), len(row.response)) for row in rows]

    def tokens(self, members: list[int]) -> int:
        """What a pass computes: packed, a shared prompt once; else every row as long as the longest."""
        if not self.packed:
            return len(members) * max((sum(self.lengths[row]) for row in members), default=0)
        prompts = {self.prompts[row]: self.lengths[row][0] for row in members}
        return sum(prompts.values()) + sum(self.lengths[row][1] for row in members)

    def split(self, indivisibles: Sequence[Sequence[int]] | None = None, replicas: int = 1) -> list[list[list[int]]]:
        """For each replica, its passes. The rows of an atom stay together; by default each row is one."""
        indivisibles = [[row] for row in range(len(self.prompts))] if indivisibles is None else indivisibles
        families: dict[int, list[list[int]]] = {}
        for number, indivisible in enumerate(indivisibles):
            families.setdefault(self.prompts[indivisible[0]] if self.packed else number, []).append(list(indivisible))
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
