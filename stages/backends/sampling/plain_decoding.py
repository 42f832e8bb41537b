"""Generation for any architecture, by the model's own forward pass and cache."""

import inspect
import logging
from collections import deque
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from stages.backends.sampling.decoding import Decoder
from stages.engines.base import Meter
from stages.models.network import Network

# From the fastest to the surest: rows padded on the left, rows of one length, and those with no cache.
Batching = Literal["padded", "even", "uncached"]
CACHE_NAMES = ("past_key_values", "cache_params", "state", "cache")  # an older name wins where a model takes two
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 0.05}  # of the mean error, as a share of the logits' spread
log = logging.getLogger("rota")


class PlainDecoder(Decoder):
    """One batch after another."""

    def __init__(
        self, network: Network, meter: Meter, prompts: list[np.ndarray], slots: int, batching: Batching
    ) -> None:
        super().__init__()
        self.network, self.meter, self.prompts, self.batching = network, meter, prompts, batching
        self.accepts = inspect.signature(network.model.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in self.accepts), CACHE_NAMES[0])
        lengths = np.array([len(prompt) for prompt in prompts])
        by_length = np.argsort(lengths, kind="stable")
        cuts = [] if batching == "padded" else (np.flatnonzero(np.diff(lengths[by_length])) + 1).tolist()
        alike = np.split(by_length, cuts)
        self.waiting = deque(rows[start : start + slots] for rows in alike for start in range(0, len(rows), slots))
        self.rows = np.zeros(0, np.int64)
        self.cache: Any = None
        self.ids: np.ndarray  # the tokens that the model is given next
        self.real: np.ndarray  # of all tokens so far, which are not padding
        self.places: np.ndarray  # of `rows` in the batch

    def next_logits(self) -> Tensor | None:
        if not len(self.rows):
            if not self.waiting:
                return None
            self._start(self.waiting.popleft())
        new = slice(-self.ids.shape[1], None)
        seen = self.real.cumsum(1)[:, new]
        self.network.flops.count(self.meter, int(self.real[:, new].sum()), int(seen.sum()), len(self.rows))
        arrays = {"input_ids": self.ids}
        if self.batching == "padded":
            arrays["attention_mask"] = self.real
            arrays |= {"position_ids": np.maximum(seen - 1, 0)} if "position_ids" in self.accepts else {}
        inputs: dict[str, Any] = {
            name: torch.tensor(array, dtype=torch.long, device=self.network.device) for name, array in arrays.items()
        }
        inputs |= {"logits_to_keep": 1} if "logits_to_keep" in self.accepts else {}
        if self.batching == "uncached":
            output = self.network.as_published(**inputs, use_cache=False)
        else:
            output = self.network.as_published(**inputs, **{self.cache_name: self.cache}, use_cache=True)
            self.cache = output[self.cache_name]
        self._keep_experts(zip(self.rows.tolist(), map(self._new_tokens, self.places), strict=True))
        logits: Tensor = output.logits[self.places.tolist(), -1]
        return logits

    def advance(self, tokens: np.ndarray, going_on: np.ndarray) -> None:
        latest = np.zeros((len(self.ids), 1), np.int64)
        latest[self.places, 0] = tokens
        self.rows, self.places = self.rows[going_on], self.places[going_on]
        self.ids = np.concatenate([self.ids, latest], axis=1) if self.batching == "uncached" else latest
        self.real = np.pad(self.real, [(0, 0), (0, 1)], constant_values=True)
        if self.batching == "even" or going_on.all() or not going_on.any():
            return  # not every cache can drop a row, so in an even batch a row that has ended runs on unseen
        if self.batching == "padded":
            self.cache.reorder_cache(torch.tensor(self.places, device=self.network.device))
        self.ids, self.real, self.places = self.ids[self.places], self.real[self.places], np.arange(len(self.rows))

    def _new_tokens(self, place: int) -> np.ndarray:
        """Where, among all the tokens given to the model, are those of a row that it had not seen."""
        width, is_first = self.ids.shape[1], self.real.shape[1] == self.prompt_width
        return place * width + (np.flatnonzero(self.real[place]) if is_first else np.array([width - 1]))

    def _start(self, rows: np.ndarray) -> None:
        self.rows, self.places, self.cache = rows, np.arange(len(rows)), None
        lengths = np.array([len(self.prompts[row]) for row in rows])
        self.real = np.arange(lengths.max())[::-1] < lengths[:, None]
        self.ids, self.prompt_width = np.zeros(self.real.shape, np.int64), self.real.shape[1]
        self.ids[self.real] = np.concatenate([self.prompts[row] for row in rows])


def choose_batching(network: Network) -> Batching:
    """The fastest way that gives what a whole forward pass does. Architectures differ, and do not all say how."""
    wanted = _probe(network, "uncached")
    tolerance = TOLERANCE[next(network.model.parameters()).dtype] * wanted.std()
    ways: tuple[Batching, ...] = ("padded", "even")
    for batching in ways:
        try:
            if (_probe(network, batching) - wanted).abs().mean() <= tolerance:
                return batching
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            log.debug("Decoding with %s batches fails: %r", batching, error)
    return "uncached"


def _probe(network: Network, batching: Batching) -> Tensor:
    """The logits of a few rows of given tokens, which start and end at different lengths."""
    prompts, steps = [np.arange(5, 14), np.arange(20, 21), np.arange(30, 39), np.arange(40, 42)], np.array([2, 5, 4, 3])
    logits: list[list[Tensor]] = [[] for _ in prompts]
    decoder = PlainDecoder(network, Meter(), prompts, len(prompts), batching)
    while (found := decoder.next_logits()) is not None:
        for row, values in zip(decoder.rows, found, strict=True):
            logits[row].append(values.float())
        done = np.array([len(logits[row]) for row in decoder.rows])
        decoder.advance(7 + decoder.rows + done, done < steps[decoder.rows])
    return torch.stack([values for row in logits for values in row]).nan_to_num(neginf=0)
