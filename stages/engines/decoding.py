"""Keeps rows in flight for the sampler: which rows run at each step, and the logits of their next tokens."""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.engines.attention import Pack
from stages.engines.base import Meter
from stages.engines.kernels import prepacked
from stages.engines.kv_cache import KVCache
from stages.engines.network import Network
from stages.engines.passes import Row


class Decoder(ExitStack):
    rows: np.ndarray  # the rows in flight, in the order of the logits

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


class PackedDecoder(Decoder):
    """Continuous batching: a waiting row takes a slot as soon as one is free. Rows in flight fill the first slots."""

    def __init__(
        self, cache: KVCache, meter: Meter, prompts: list[np.ndarray], slots: int, longest: int, max_tokens: int
    ) -> None:
        super().__init__()
        self.cache, self.network, self.meter = cache, cache.network, meter
        self.prompts, self.slots, self.longest, self.max_tokens = prompts, slots, longest, max_tokens
        families: dict[bytes, list[int]] = {}
        for row, prompt in enumerate(prompts):
            families.setdefault(prompt.tobytes(), []).append(row)
        self.waiting = deque(families.values())
        self.ready: deque[tuple[int, Prefilled]] = deque()
        self.rows = self.positions = self.tokens = np.zeros(0, np.int64)
        if prompts and self.network.device == "cpu":
            self.enter_context(prepacked(self.network, slots))
            self.callback(cache.free)  # it costs little to make again, and the update needs the room

    def next_logits(self) -> Tensor | None:
        hidden = []
        if len(self.rows):
            hidden.append(self.cache.decode(self.tokens, self.positions))
            self.positions = self.positions + 1
            self.network.count(self.meter, len(self.rows), int(self.positions.sum()), 0)
        while len(self.rows) < self.slots and (self.ready or self.waiting):
            if not self.ready:
                self._prefill()
            row, prompt = self.ready.popleft()
            self.cache.start(len(self.rows), prompt.states)
            self.rows, self.positions = np.append(self.rows, row), np.append(self.positions, len(self.prompts[row]))
            hidden.append(prompt.hidden[None])
        self.network.count(self.meter, 0, 0, len(self.rows))
        logits: Tensor | None = self.network.model.lm_head(torch.cat(hidden)) if hidden else None
        return logits

    def advance(self, tokens: np.ndarray, going_on: np.ndarray) -> None:
        order = np.arange(going_on.sum())
        gaps = np.flatnonzero(~going_on[: len(order)])
        order[gaps] = len(order) + np.flatnonzero(going_on[len(order) :])
        for gap in gaps.tolist():
            self.cache.move(order[gap], gap, self.positions[order[gap]])
        self.rows, self.positions, self.tokens = self.rows[order], self.positions[order], tokens[order]

    def _prefill(self) -> None:
        """A whole pass of the next prompts, each once. Those that find no slot yet wait in `ready`."""
        families: list[list[int]] = []
        size = 0
        while self.waiting and len(families) < self.slots:
            size += len(self.prompts[self.waiting[0][0]])
            if families and size > self.max_tokens:
                break
            families.append(self.waiting.popleft())
        prompts = [self.prompts[rows[0]] for rows in families]
        pack, layers = Pack([Row(prompt, prompt[:0]) for prompt in prompts], self.network.device), []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            layers.append(torch.stack([key, value]).transpose(1, 2))
            return pack.attend(layer, query, key, value, scale)

        hidden, states = self.network.hidden(pack.ids, pack.positions, attend), torch.stack(layers)
        self.network.count(self.meter, pack.size, pack.attended, 0)
        if not len(self.rows):
            self.cache.reserve(states, self.slots, self.longest)
        for rows, places in zip(families, pack.places, strict=True):
            prompt = Prefilled(states[..., places[0] : places[-1] + 1, :], hidden[places[-1]])
            self.ready.extend((row, prompt) for row in rows)


class PaddedDecoder(Decoder):
    """For any architecture: one batch after another, padded on the left, in transformers' own cache."""

    def __init__(self, network: Network, meter: Meter, prompts: list[np.ndarray], slots: int) -> None:
        super().__init__()
        self.network, self.meter, self.prompts = network, meter, prompts
        by_length = np.argsort([len(prompt) for prompt in prompts], kind="stable")
        self.waiting = deque(by_length[start : start + slots] for start in range(0, len(prompts), slots))
        self.rows = np.zeros(0, np.int64)
        self.cache: Any = None
        self.ids: np.ndarray  # the tokens that the model has yet to see
        self.real: np.ndarray  # of all tokens so far, which are not padding

    def next_logits(self) -> Tensor | None:
        if not len(self.rows):
            if not self.waiting:
                return None
            self.rows, self.cache = self.waiting.popleft(), None
            lengths = np.array([len(self.prompts[row]) for row in self.rows])
            self.real = np.arange(lengths.max())[::-1] < lengths[:, None]
            self.ids = np.zeros(self.real.shape, np.int64)
            self.ids[self.real] = np.concatenate([self.prompts[row] for row in self.rows])
        new = slice(-self.ids.shape[1], None)
        seen = self.real.cumsum(1)[:, new]
        self.network.count(self.meter, int(self.real[:, new].sum()), int(seen.sum()), len(self.rows))
        inputs = {"input_ids": self.ids, "attention_mask": self.real, "position_ids": np.maximum(seen - 1, 0)}
        tensors = {
            name: torch.tensor(array, dtype=torch.long, device=self.network.device) for name, array in inputs.items()
        }
        output = self.network.model(**tensors, past_key_values=self.cache, use_cache=True, logits_to_keep=1)
        self.cache = output.past_key_values
        logits: Tensor = output.logits[:, -1]
        return logits

    def advance(self, tokens: np.ndarray, going_on: np.ndarray) -> None:
        self.rows, self.ids = self.rows[going_on], tokens[going_on, None]
        self.real = np.pad(self.real[going_on], [(0, 0), (0, 1)], constant_values=True)
        if not going_on.all():
            self.cache.reorder_cache(torch.tensor(np.flatnonzero(going_on), device=self.network.device))
