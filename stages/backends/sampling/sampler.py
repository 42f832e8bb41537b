"""`Sampler` is the built-in generator, which runs the model in the worker's own process."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conf.schema import SamplingConfig
from stages.backends.forward.torch_engine import TorchEngine
from stages.backends.sampling.decoding import Decoder, PackedDecoder, PrefixCache
from stages.backends.sampling.kv_cache import KVCache
from stages.backends.sampling.plain_decoding import Batching, PlainDecoder, choose_batching
from stages.batch import indices_by_key
from stages.chat.grammars import Matcher
from stages.chat.stop_strings import StopStrings
from stages.chat.tokens import Chat
from stages.distributed.offload import release_memory
from stages.engines.allowed import TokenSet
from stages.engines.base import Meter, ModelSpec, Part, RankContext
from stages.engines.requests import Completion, Request
from stages.engines.responses import Responding
from stages.engines.workload import decodes_in_graphs
from stages.model_files.metadata import positions, rope_switch
from stages.models.capabilities import experts_per_token

STEPS_AN_EXCHANGE = 8  # a count and not a time, since all ranks of a replica must stop at the same step


class Drawn(NamedTuple):
    tokens: Tensor
    logprobs: Tensor  # of the tokens, over the whole vocabulary
    weights: Tensor  # [rows, vocabulary]: the probabilities that top-k and top-p have kept, and 0 elsewhere


def draw(logits: Tensor, uniforms: Tensor, sampling: SamplingConfig) -> Drawn:
    """Draw a token for each row, by inverting the cumulative distribution at the row's uniform number."""
    logits = logits.float()
    logprobs = torch.log_softmax(logits if sampling.temperature in (0, 1) else logits / sampling.temperature, -1)
    if sampling.temperature == 0:
        tokens, weights = logprobs.argmax(-1, keepdim=True), logprobs[:, :0]
    else:
        weights = _truncated(logprobs.exp(), sampling)
        # A GPU's fp32 running sum can step backwards. A CPU's is kept in double precision as it is.
        sums = weights.cumsum(-1, dtype=None if logits.is_cpu else torch.float64)
        tokens = torch.searchsorted(sums, uniforms[:, None] * sums[:, -1:], right=True).clamp_(max=sums.shape[1] - 1)
    return Drawn(tokens[:, 0], logprobs.gather(1, tokens)[:, 0], weights)


def kept_sets(weights: Tensor) -> tuple[list[TokenSet], list[float]]:
    """Return each row's set of tokens, and the logarithm of the probability that the set holds."""
    masks: np.ndarray = (weights > 0).cpu().numpy()
    return [TokenSet.of(mask) for mask in masks], weights.sum(-1).log().tolist()


def _truncated(probabilities: Tensor, sampling: SamplingConfig) -> Tensor:
    """Return the probabilities with 0 outside the top k, and outside the top p of those."""
    vocabulary = probabilities.shape[1]
    count = min(sampling.top_k or vocabulary, vocabulary)
    if count == vocabulary and sampling.top_p == 1:
        return probabilities
    top, tokens = probabilities.topk(count)
    if sampling.top_p < 1:
        sums = top.cumsum(-1)
        top = top.masked_fill(sums - top >= sampling.top_p * sums[:, -1:], 0)
    return torch.zeros_like(probabilities).scatter_(1, tokens, top)


@dataclass
class _Running:
    request: Request
    uniforms: np.ndarray  # one for each token that it may still get
    stop: StopStrings | None
    matcher: Matcher | None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    allowed: list[TokenSet | None] = field(default_factory=list)


class Generation:
    """`Generation` is the sampler's loop. Requests may join at any step, each under a ticket."""

    def __init__(self, decoder: Decoder, chat: Chat, model: str, version: int) -> None:
        self.decoder, self._chat, self._model, self._version = decoder, chat, model, version
        self._stop_ids = set(chat.stop_ids)
        self.in_flight: dict[int, _Running] = {}

    def add(self, requests: dict[int, Request]) -> None:
        for ticket, request in requests.items():
            begun, strings = len(request.input.response), request.sampling.stop
            uniforms = np.random.default_rng(request.seed).random(begun + request.max_tokens, np.float32)[begun:]
            stop = StopStrings(self._chat.tokenizer, strings) if strings else None
            matcher = Matcher(self._chat, request.grammar) if request.grammar else None
            self.in_flight[ticket] = _Running(request, uniforms, stop, matcher)
        self.decoder.add(requests)

    def step(self, meter: Meter) -> dict[int, Completion]:
        """Draw one token for each request that has a slot, and return the completions of those that end with it."""
        logits = self.decoder.next_logits(meter)
        tickets = self.decoder.tickets.tolist()
        running = [self.in_flight[ticket] for ticket in tickets]
        settings = [one.request.sampling for one in running]
        alike = indices_by_key((one.temperature, one.top_p, one.top_k) for one in settings)
        for places in alike:
            self._draw(logits if len(alike) == 1 else logits[places], [running[place] for place in places])

        stopped = np.array([self._has_stopped(one) for one in running])
        going_on = ~stopped & np.array([len(one.ids) < one.request.max_tokens for one in running])
        self.decoder.advance(np.array([one.ids[-1] for one in running], np.int32), going_on)
        return {tickets[at]: self._completion(tickets[at], bool(stopped[at])) for at in np.flatnonzero(~going_on)}

    def _draw(self, logits: Tensor, running: list[_Running]) -> None:
        """Add a token to each of `running`, which share their temperature, top-p and top-k."""
        masks = {place: one.matcher.mask(logits.shape[1]) for place, one in enumerate(running) if one.matcher}
        if masks:
            is_refused = torch.tensor(~np.stack(list(masks.values())), device=logits.device)
            logits[list(masks)] = logits[list(masks)].masked_fill(is_refused, -torch.inf)
        request = running[0].request
        uniforms = torch.tensor(np.array([one.uniforms[len(one.ids)] for one in running]), device=logits.device)
        drawn = draw(logits, uniforms, request.sampling)
        tokens, logprobs = drawn.tokens.tolist(), drawn.logprobs.tolist()
        if np.isnan(logprobs).any():
            raise FloatingPointError(f"the logits of '{self._model}' are not finite: its weights have diverged")
        records_nucleus = request.truncates and any(one.request.records_sets for one in running)
        sets, log_masses = kept_sets(drawn.weights) if records_nucleus else ([], [])

        for place, one in enumerate(running):
            one.ids.append(tokens[place])
            one.logprobs.append(logprobs[place])
            if one.matcher:
                one.matcher.advance(tokens[place])
            if one.request.records_sets and records_nucleus:
                one.allowed.append(sets[place])
                one.logprobs[-1] -= log_masses[place]
            elif one.request.records_sets and one.matcher:
                one.allowed.append(TokenSet.of(masks[place]))

    def _has_stopped(self, one: _Running) -> bool:
        if one.ids[-1] in self._stop_ids and not one.request.sampling.ignore_eos:
            return True
        return bool(one.stop and one.stop.ends(np.concatenate([one.request.input.response, one.ids])))

    def _completion(self, ticket: int, stopped: bool) -> Completion:
        one, (cached, experts) = self.in_flight.pop(ticket), self.decoder.take_record(ticket)
        return Completion(
            np.array(one.ids, np.int32),
            np.array(one.logprobs, np.float32),
            stopped,
            np.full(len(one.ids), self._version, np.int32),
            cached,
            one.allowed,
            None if experts is None else experts[one.request.seen :],
        )


class Sampler(TorchEngine, Responding):
    def __init__(self, spec: ModelSpec, rank_context: RankContext, shared: TorchEngine | None = None) -> None:
        super().__init__(spec, rank_context, shared)
        if self.owner.spec.sharded_forward:
            raise ValueError(f"'{spec.name}' cannot sample from '{spec.shares}', whose weights ZeRO-3 has sharded")
        network = self.network
        self.max_length = network.max_length
        graphs = decodes_in_graphs(spec, bool(experts_per_token(network.model)), network.rope_switch < math.inf)
        self.cache = KVCache(network, graphs=graphs and rank_context.device == "cuda")
        self._stream: Generation | None = None
        self.batching: Batching | None = None  # set only for a model that cannot use `PackedDecoder`
        if not (network.packed and network.has_even_layers):
            with self.inferring():
                self.batching = choose_batching(network)
        if self.batching == "uncached":
            family = self.network.model.config.model_type
            self.warnings.append(
                f"A {family} model's cache gives other logits in a batch, so it generates without. That is slow."
            )

    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        self.require("kv_cache")
        ended: dict[int, Completion] = {}
        with self.inferring():
            generation = self._generation(len(requests))
            with generation.decoder:
                generation.add(dict(enumerate(requests)))
                while generation.in_flight:
                    ended |= generation.step(self.meter)
        return [ended[ticket] for ticket in range(len(requests))]

    def open_stream(self, rollouts: int) -> float:
        self.close_stream()
        self.require("kv_cache")
        stored = self.network.model.config.to_dict()
        most = min(positions(stored), rope_switch(stored))
        with self.inferring():
            self._stream = self._generation(rollouts, kept_tokens=int(min(self.workload.longest_sample, most)))
        return most

    def exchange(self, requests: dict[int, Request]) -> dict[int, Completion]:
        assert self._stream
        ended: dict[int, Completion] = {}
        with self.inferring():
            self._stream.add(requests)
            for _ in range(STEPS_AN_EXCHANGE):
                if self._stream.in_flight:
                    ended |= self._stream.step(self.meter)
        return ended

    def close_stream(self) -> None:
        if self._stream:
            self._stream.decoder.close()
        self._stream = None

    def _generation(self, rows: int, kept_tokens: int = 0) -> Generation:
        """Set up decoding for `rows` requests at a time, with a prefix cache of `kept_tokens` for each."""
        slots, records_experts = max(min(self.workload.inference_rows, rows), 1), self.settings.replay_routing
        decoder: Decoder
        if self.batching:
            decoder = PlainDecoder(self.network, self.workload.inference_rows, records_experts, self.batching)
        else:
            prefixes = PrefixCache(slots * kept_tokens) if kept_tokens else None
            decoder = PackedDecoder(self.cache, slots, self.workload.pass_tokens, records_experts, prefixes)
        return Generation(decoder, self.chat, self.spec.name, self.version)

    def measured_bytes(self) -> dict[str, int]:
        return {**super().measured_bytes(), "kv_cache": self.cache.peak_bytes}

    def _onload(self, part: Part) -> None:
        if part == "weights":  # the cache is allocated by the next generation, which knows its size
            super()._onload(part)

    def _offload(self, part: Part) -> None:
        if part == "weights":
            super()._offload(part)
        else:
            self.cache.free()
            release_memory(self.rank_context.device)
