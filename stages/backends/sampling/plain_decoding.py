"""This module generates with any architecture, through the model's own forward pass and cache."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from conf.schema import SamplingConfig
from stages.backends.sampling.decoding import Decoder
from stages.engines.base import Meter
from stages.engines.inputs import ModelInput, PassTokens
from stages.engines.requests import Request
from stages.models.network import Network
from stages.uploads import upload

# From the fastest to the surest: rows padded on the left, rows of one length, and those with no cache.
Batching = Literal["padded", "even", "uncached"]
CACHE_NAMES = ("past_key_values", "cache_params", "state", "cache")  # an older name wins where a model takes two
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 0.05}  # of the mean error, as a share of the logits' spread
log = logging.getLogger("rota")


class PlainDecoder(Decoder):
    """A `PlainDecoder` decodes one batch to its end, and then takes the shortest of the requests that wait.

    Its tokens are read at each step, since transformers' own masks and caches make the host wait anyway.
    """

    def __init__(self, network: Network, slots: int, records_experts: bool, batching: Batching) -> None:
        super().__init__(network, slots, records_experts)
        self.batching, self.accepts = batching, inspect.signature(network.model.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in self.accepts), CACHE_NAMES[0])
        self.waiting: list[int] = []
        self.cache: Any = None
        self.ids: np.ndarray  # the tokens that the model is given next
        self.real: np.ndarray  # the mask of all tokens so far that are not padding
        self.places: np.ndarray  # the batch's row for each of `tickets`

    def add(self, requests: dict[int, Request]) -> None:
        super().add(requests)
        self.waiting = sorted([*self.waiting, *requests], key=lambda ticket: len(self.contexts[ticket]))

    def next_logits(self, meter: Meter) -> Tensor:
        is_first_step = not len(self.tickets)
        if is_first_step:
            self._start()
        width, tickets = self.ids.shape[1], self.tickets.tolist()
        real, seen = self.real[:, -width:], self.real.cumsum(1)[:, -width:]
        self.network.flops.count(meter, int(real.sum()), int(seen.sum()), len(self.tickets))
        places = [place * width + np.flatnonzero(real[place]) for place in self.places]
        positions = [seen.flat[own] - 1 for own in places]
        contents = PassTokens([self.contexts[ticket] for ticket in tickets], places, positions, self.ids.size)
        self.network.give(contents)
        self.network.give_images(contents, meter)

        arrays = {"input_ids": self.ids}
        if self.batching == "padded":
            arrays["attention_mask"] = self.real
            if "position_ids" in self.accepts:
                arrays["position_ids"] = np.maximum(seen - 1, 0)
        device = self.network.device
        inputs: dict[str, Any] = {name: upload(array, device, torch.long) for name, array in arrays.items()}
        if "logits_to_keep" in self.accepts:
            inputs["logits_to_keep"] = 1
        if self.batching == "uncached":
            output = self.network.as_published(**inputs, use_cache=False)
        else:
            output = self.network.as_published(**inputs, **{self.cache_name: self.cache}, use_cache=True)
            self.cache = output[self.cache_name]
        self._keep_experts(tickets, places if is_first_step else [own[-1:] for own in places])
        return output.logits[upload(self.places, device), -1]

    def advance(self, responses: Sequence[Sequence[int]], going_on: np.ndarray, meter: Meter) -> None:
        self._read_experts()
        latest = np.zeros((len(self.ids), 1), np.int64)
        latest[self.places, 0] = [response[-1] for response in responses]
        self.tickets, self.places = self.tickets[going_on], self.places[going_on]
        self.ids = np.concatenate([self.ids, latest], axis=1) if self.batching == "uncached" else latest
        self.real = np.pad(self.real, [(0, 0), (0, 1)], constant_values=True)
        if self.batching == "even" or going_on.all() or not going_on.any():
            return  # not every cache can drop a row, so in an even batch a row that has ended runs on unseen
        if self.batching == "padded":
            self.cache.reorder_cache(upload(self.places, self.network.device))
        self.ids, self.real, self.places = self.ids[self.places], self.real[self.places], np.arange(len(self.tickets))

    def _start(self) -> None:
        prompts = [self.contexts[ticket].prompt for ticket in self.waiting[: self.slots]]
        if self.batching != "padded":
            prompts = [prompt for prompt in prompts if len(prompt) == len(prompts[0])]
        self.tickets, self.waiting = np.array(self.waiting[: len(prompts)]), self.waiting[len(prompts) :]
        self.places, self.cache = np.arange(len(prompts)), None
        lengths = np.array([len(prompt) for prompt in prompts])
        self.real = np.arange(lengths.max())[::-1] < lengths[:, None]
        self.ids = np.zeros(self.real.shape, np.int64)
        self.ids[self.real] = np.concatenate(prompts)


def choose_batching(network: Network) -> Batching:
    """Return the fastest batching that matches an uncached forward pass. Models do not say which they support."""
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
    """Return the logits of a few fixed sequences, which start and end at different lengths."""
    prompts, steps = [np.arange(5, 14), np.arange(20, 21), np.arange(30, 39), np.arange(40, 42)], np.array([2, 5, 4, 3])
    logits: list[list[Tensor]] = [[] for _ in prompts]
    decoder = PlainDecoder(network, len(prompts), False, batching)
    decoder.add({row: Request(ModelInput(ids, ids[:0]), 1, 0, SamplingConfig()) for row, ids in enumerate(prompts)})
    while decoder.waiting or len(decoder.tickets):
        found = decoder.next_logits(Meter())
        for row, values in zip(decoder.tickets, found, strict=True):
            logits[row].append(values.float())
        done = np.array([len(logits[row]) for row in decoder.tickets])
        decoder.advance((7 + decoder.tickets + done)[:, None].tolist(), done < steps[decoder.tickets], Meter())
    return torch.stack([values for row in logits for values in row]).nan_to_num(neginf=0)
