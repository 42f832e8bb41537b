"""`Generation` is the built-in sampler's loop: it draws tokens from a decoder's logits, and ends the requests."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conf.schema import SamplingConfig
from stages.backends.sampling.decoding import Decoder
from stages.batch import indices_by_key
from stages.chat.grammars import Matcher
from stages.chat.stop_strings import StopStrings
from stages.chat.tokens import Chat
from stages.engines.allowed import TokenSet
from stages.engines.base import Meter
from stages.engines.requests import Completion, Request
from stages.uploads import upload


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
    has_stopped: bool = False

    @property
    def tokens_left(self) -> int:
        return 0 if self.has_stopped else self.request.max_tokens - len(self.ids)


class _Unread(NamedTuple):
    """An `_Unread` is one step's draw for requests with the same settings. Its tensors are on their way to the host."""

    running: list[_Running]
    tokens: Tensor
    logprobs: Tensor
    grammar_masks: dict[int, np.ndarray]
    nucleus: tuple[Tensor, Tensor] | None  # each row's mask under top-k and top-p, and the log of its probability


class Generation:
    """Requests may join a `Generation` between any two calls of `run`, each under a ticket."""

    def __init__(self, decoder: Decoder, chat: Chat, model: str, version: int) -> None:
        self.decoder, self._chat, self._model, self._version = decoder, chat, model, version
        self._stop_ids = set(chat.stop_ids)
        self.in_flight: dict[int, _Running] = {}
        self.steps = 0
        self._unread: list[_Unread] = []

    def add(self, requests: dict[int, Request]) -> None:
        for ticket, request in requests.items():
            begun, strings = len(request.input.response), request.sampling.stop
            uniforms = np.random.default_rng(request.seed).random(begun + request.max_tokens, np.float32)[begun:]
            stop = StopStrings(self._chat.tokenizer, strings) if strings else None
            matcher = Matcher(self._chat, request.grammar) if request.grammar else None
            self.in_flight[ticket] = _Running(request, uniforms, stop, matcher)
        self.decoder.add(requests)

    def run(self, meter: Meter) -> dict[int, Completion]:
        """Draw up to `steps_a_read` tokens for each request that has a slot, and return those requests that end.

        The host sees the tokens only after the last step, and throws away what a request drew after its end.
        """
        logits = self.decoder.next_logits(meter)
        tickets = self.decoder.tickets.tolist()
        running = [self.in_flight[ticket] for ticket in tickets]
        settings = [one.request.sampling for one in running]
        alike = indices_by_key((one.temperature, one.top_p, one.top_k) for one in settings)
        steps = self._steps_until_read(running)
        tokens = self._draw_all(logits, running, alike, 0)
        for ahead in range(1, steps):
            del logits  # or two steps' logits would exist at once
            logits = self.decoder.look_ahead(tokens)
            tokens = self._draw_all(logits, running, alike, ahead)
        self.steps += steps

        self.decoder.downloads.wait()
        unread, self._unread = self._unread, []
        for drawn in unread:
            self._read(drawn)
        going_on = np.array([one.tokens_left > 0 for one in running])
        self.decoder.advance([one.ids for one in running], going_on, meter)
        return {tickets[at]: self._completion(tickets[at]) for at in np.flatnonzero(~going_on)}

    def _steps_until_read(self, running: list[_Running]) -> int:
        """Return 1 if a request has a grammar, which needs each token on the host to say what may follow it."""
        if self.decoder.steps_a_read == 1 or any(one.matcher for one in running):
            return 1
        return min(self.decoder.steps_a_read, max(one.tokens_left for one in running))

    def _draw_all(self, logits: Tensor, running: list[_Running], alike: list[list[int]], ahead: int) -> Tensor:
        """Return a token for each of `running`, `ahead` steps after the last one that was read."""
        if len(alike) == 1:
            return self._draw(logits, running, ahead)
        tokens = logits.new_empty(len(running), dtype=torch.long)
        for places in alike:
            rows = upload(places, logits.device, torch.long)
            tokens[rows] = self._draw(logits[rows], [running[place] for place in places], ahead)
        return tokens

    def _draw(self, logits: Tensor, running: list[_Running], ahead: int) -> Tensor:
        """Return a token for each of `running`, which share their temperature, top-p and top-k."""
        masks = {place: one.matcher.mask(logits.shape[1]) for place, one in enumerate(running) if one.matcher}
        if masks:
            rows = upload(list(masks), logits.device)
            is_refused = upload(~np.stack(list(masks.values())), logits.device)
            logits[rows] = logits[rows].masked_fill(is_refused, -torch.inf)
        request, download = running[0].request, self.decoder.downloads.start
        uniforms = [one.uniforms[min(len(one.ids) + ahead, len(one.uniforms) - 1)] for one in running]
        drawn = draw(logits, upload(np.array(uniforms), logits.device), request.sampling)
        nucleus = None
        if request.truncates and any(one.request.records_sets for one in running):
            nucleus = download(drawn.weights > 0), download(drawn.weights.sum(-1).log())
        self._unread.append(_Unread(running, download(drawn.tokens), download(drawn.logprobs), masks, nucleus))
        return drawn.tokens

    def _read(self, drawn: _Unread) -> None:
        """Add one step's tokens to the requests that had not ended before it."""
        tokens, logprobs = drawn.tokens.tolist(), drawn.logprobs.tolist()
        if drawn.nucleus:
            masks, log_masses = drawn.nucleus[0].cpu().numpy(), drawn.nucleus[1].tolist()
        for place, one in enumerate(drawn.running):
            if not one.tokens_left:
                continue
            if math.isnan(logprobs[place]):
                raise FloatingPointError(f"the logits of '{self._model}' are not finite: its weights have diverged")
            one.ids.append(tokens[place])
            one.logprobs.append(logprobs[place])
            if one.matcher:
                one.matcher.advance(tokens[place])
            if one.request.records_sets and drawn.nucleus:
                one.allowed.append(TokenSet.of(masks[place]))
                one.logprobs[-1] -= log_masses[place]
            elif one.request.records_sets and one.matcher:
                one.allowed.append(TokenSet.of(drawn.grammar_masks[place]))
            one.has_stopped = self._has_stopped(one)

    def _has_stopped(self, one: _Running) -> bool:
        if one.ids[-1] in self._stop_ids and not one.request.sampling.ignore_eos:
            return True
        return bool(one.stop and one.stop.ends(np.concatenate([one.request.input.response, one.ids])))

    def _completion(self, ticket: int) -> Completion:
        one = self.in_flight.pop(ticket)
        cached, experts = self.decoder.take_record(ticket, len(one.ids))
        return Completion(
            np.array(one.ids, np.int32),
            np.array(one.logprobs, np.float32),
            one.has_stopped,
            np.full(len(one.ids), self._version, np.int32),
            cached,
            one.allowed,
            None if experts is None else experts[one.request.seen :],
        )
