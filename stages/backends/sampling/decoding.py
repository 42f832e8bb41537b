"""Keeps rows in flight for the sampler: which rows run at each step, and the logits of their next tokens."""

from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.backends.sampling.kv_cache import KVCache
from stages.engines.base import Meter
from stages.models.attention import AttentionOptions
from stages.models.kernels import prepacked
from stages.models.micro_batches import Row, by_prompt
from stages.models.network import Network
from stages.models.packing import Pack

LENGTH_CLASS = 64  # tokens; prompts of one class keep their order


class Decoder(ExitStack):
    rows: np.ndarray  # the rows in flight, in the order of the logits
    meter: Meter
    network: Network
    experts: dict[int, list[np.ndarray]] | None = None  # for each row, those of the tokens that the model has taken

    def record_experts(self) -> dict[int, list[np.ndarray]]:
        self.enter_context(self.network.routing.recording())
        self.experts = defaultdict(list)
        return self.experts

    def _keep_experts(self, tokens_of: Iterable[tuple[int, Any]]) -> None:
        """After each forward pass, with where each row's tokens were in it."""
        if self.experts is not None:
            chosen = self.network.routing.take()
            for row, places in tokens_of:
                self.experts[row].append(chosen[places])

    def next_logits(self) -> Tensor | None:
        """[rows, vocabulary], or None when all rows have ended."""
        raise NotImplementedError

    def advance(self, tokens: np.ndarray, going_on: np.ndarray) -> None:
        """Takes each row's token, and drops the rows that have ended."""
        raise NotImplementedError


@dataclass(frozen=True)
class Prefilled:
    states: Tensor  # [layers, key or value, heads, tokens, width]
    hidden: Tensor  # of the last token
    places: np.ndarray | slice = field(default_factory=lambda: slice(None))  # of the prompt's tokens in `states`


class PackedDecoder(Decoder):
    """Continuous batching: a waiting row takes a slot as soon as one is free. Rows in flight fill the first slots."""

    def __init__(
        self, cache: KVCache, meter: Meter, prompts: list[np.ndarray], slots: int, longest: int, max_tokens: int
    ) -> None:
        super().__init__()
        self.cache, self.network, self.meter = cache, cache.network, meter
        self.prompts, self.slots, self.longest, self.max_tokens = dict(enumerate(prompts)), slots, longest, max_tokens
        # Long prompts take the first slots, so that attention need not pad the short ones to their length.
        self.waiting = deque(sorted(by_prompt(prompts), key=lambda rows: -(len(prompts[rows[0]]) // LENGTH_CLASS)))
        self.ready: deque[tuple[int, int, Prefilled]] = deque()  # a row, its prompt's number, and that prompt
        self._numbers = count()
        self._in_slots = np.zeros((0, 2), np.int64)  # the number and the length of each row's prompt
        self.rows = self.positions = self.tokens = np.zeros(0, np.int64)
        if slots and self.network.device == "cpu":
            self.enter_context(prepacked(self.network, slots))
            self.callback(cache.free)  # it costs little to make again, and the update needs the room

    def next_logits(self) -> Tensor | None:
        hidden = []
        if len(self.rows):
            hidden.append(self.cache.decode(self.tokens, self.positions, self._in_slots))
            self._keep_experts((row, [slot]) for slot, row in enumerate(self.rows.tolist()))
            self.positions = self.positions + 1
            self.network.flops.count(self.meter, len(self.rows), int(self.positions.sum()), 0)
        while len(self.rows) < self.slots and (self.ready or self.waiting):
            if not self.ready:
                self._prefill()
            row, number, prompt = self.ready.popleft()
            self.cache.start(len(self.rows), prompt.states[..., prompt.places, :])
            self.rows, self.positions = np.append(self.rows, row), np.append(self.positions, len(self.prompts[row]))
            self._in_slots = np.append(self._in_slots, [[number, len(self.prompts[row])]], axis=0)
            hidden.append(prompt.hidden[None])
        self.network.flops.count(self.meter, 0, 0, len(self.rows))
        logits: Tensor | None = self.network.logits(torch.cat(hidden)) if hidden else None
        return logits

    def advance(self, tokens: np.ndarray, going_on: np.ndarray) -> None:
        order = np.arange(going_on.sum())
        gaps = np.flatnonzero(~going_on[: len(order)])
        order[gaps] = len(order) + np.flatnonzero(going_on[len(order) :])
        for gap in gaps.tolist():
            self.cache.move(order[gap], gap, self.positions[order[gap]])
        self.rows, self.positions, self.tokens = self.rows[order], self.positions[order], tokens[order]
        self._in_slots = self._in_slots[order]

    def _prefill(self) -> None:
        """One micro-batch of the next distinct prompts. Their rows wait in `ready` until a slot is free."""
        families: list[list[int]] = []
        size = 0
        while self.waiting and len(families) < self.slots:
            size += len(self.prompts[self.waiting[0][0]])
            if families and size > self.max_tokens:
                break
            families.append(self.waiting.popleft())
        prefilled = self._compute(families)
        if not len(self.rows):
            self.cache.reserve(prefilled[0].states, self.slots, self.longest)
        for rows, prompt, number in zip(families, prefilled, self._numbers, strict=False):
            self.ready.extend((row, number, prompt) for row in rows)

    def _compute(self, families: list[list[int]]) -> list[Prefilled]:
        prompts = [self.prompts[rows[0]] for rows in families]
        pack, layers = Pack([Row(prompt, prompt[:0]) for prompt in prompts], self.network.device), []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            layers.append(torch.stack([key, value]).transpose(1, 2))
            return pack.attend(layer, query, key, value, options)

        hidden, states = self.network.hidden(pack.ids, pack.positions, attend), torch.stack(layers)
        self._keep_experts((row, at) for rows, at in zip(families, pack.places, strict=True) for row in rows)
        self.network.flops.count(self.meter, pack.size, pack.attended, 0)
        return [Prefilled(states, hidden[places[-1]], places) for places in pack.places]
