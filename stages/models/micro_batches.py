"""Which rows go through the model together, and on which replica. A function of the data and the settings alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stages.batch import Batch

ROUTED_EXPERTS = "routed_experts"
# By device, in logits: how many exist at a time, and how many stay for the backward pass, which recomputes the rest.
LOGIT_CHUNK = {"cpu": 1 << 24} | dict.fromkeys(["cuda", "meta"], 1 << 27)
LOGITS_KEPT = {"cpu": 1 << 25} | dict.fromkeys(["cuda", "meta"], 1 << 29)


@dataclass(frozen=True)
class Row:
    prompt: np.ndarray
    response: np.ndarray
    experts: np.ndarray | None = None  # that each token but the last is sent to, as in `Routing`

    @cached_property
    def prompt_key(self) -> bytes:
        """Equal for rows whose prompt may be computed once."""
        return self.prompt.tobytes() + (b"" if self.experts is None else self.experts[: len(self.prompt)].tobytes())


def alike(keys: Iterable[bytes]) -> list[list[int]]:
    """The row numbers of each distinct key, in order of first appearance."""
    members: dict[bytes, list[int]] = {}
    for row, key in enumerate(keys):
        members.setdefault(key, []).append(row)
    return list(members.values())


def by_prompt(prompts: Iterable[np.ndarray]) -> list[list[int]]:
    return alike(prompt.tobytes() for prompt in prompts)


def rows_of(batch: Batch) -> list[Row]:
    """One for each sample, and one more for each prompt that `prompt_mask` marks inside a response."""
    rows: list[Row] = []
    for prompt, response, cuts in (
        zip(batch["prompt_ids"], batch["response_ids"], _cuts(batch), strict=True) if len(batch) else ()
    ):
        parts = [prompt, *np.split(response, cuts)]
        rows += map(Row, parts[::2], parts[1::2])
    if any(not len(row.prompt) for row in rows):
        raise ValueError("a prompt has no tokens, so nothing predicts the first token of its response")
    return _with_experts(rows, batch[ROUTED_EXPERTS]) if ROUTED_EXPERTS in batch else rows


def outlines_of(batch: Batch) -> list[Row]:
    """What a `Splitter` needs of `rows_of(batch)`. It reads a response only for the prompts inside it."""
    if "prompt_mask" in batch:
        return rows_of(batch)
    routed = batch[ROUTED_EXPERTS] if ROUTED_EXPERTS in batch else [np.zeros(0)] * len(batch)
    return [
        Row(prompt, np.broadcast_to(0, length), experts[: len(prompt)].copy() if len(experts) else None)
        for prompt, length, experts in zip(batch["prompt_ids"], batch["response_ids"].lengths, routed, strict=True)
    ]


def _with_experts(rows: list[Row], routed: Iterable[np.ndarray]) -> list[Row]:
    """A row that has none, as in an evaluation, leaves the choice to the routers."""
    return [
        replace(row, experts=experts[: len(row.prompt) + len(row.response) - 1]) if len(experts) else row
        for row, experts in zip(rows, routed, strict=True)
    ]


def samples_of_rows(batch: Batch) -> np.ndarray:
    """For each of `rows_of(batch)`, its sample's place in the batch."""
    return np.repeat(np.arange(len(batch)), [1 + len(cuts) // 2 for cuts in _cuts(batch)])


def _cuts(batch: Batch) -> list[np.ndarray]:
    """Where each later prompt begins and ends."""
    if "prompt_mask" not in batch:
        return [np.zeros(0, np.int64)] * len(batch)
    return [np.flatnonzero(np.diff(mask, prepend=False)) for mask in batch["prompt_mask"]]


class Splitter:
    """Cuts rows into micro-batches. One exceeds `max_rows` or `max_tokens` only if it is a single set of `together`."""

    def __init__(self, rows: Sequence[Row], max_rows: int, max_tokens: int, packed: bool) -> None:
        self.max_rows, self.max_tokens, self.packed = max_rows, max_tokens, packed
        numbers: dict[bytes, int] = {}
        self.prompts = [numbers.setdefault(row.prompt_key, len(numbers)) for row in rows]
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
