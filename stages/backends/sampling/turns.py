"""The built-in generator's turns in progress, between `begin_turns` and `end_turns`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from conf.schema import SamplingConfig
from stages.backends.sampling.decoding import Decoder
from stages.backends.sampling.drawing import draw_checked
from stages.backends.sampling.turn_decoding import TurnDecoder
from stages.chat.stop_strings import StopStrings
from stages.chat.tokens import Chat
from stages.engines.base import Completion, Meter, TurnRequest

STEPS_A_CALL = 8  # a turn that is ready waits for so many. All ranks of a replica must stop at the same step


@dataclass
class _Turn:
    request: TurnRequest
    uniforms: np.ndarray
    stop: StopStrings | None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Turns:
    """With no `packed` decoder, `plain` makes one for the turns that are ready whenever the last batch has ended."""

    def __init__(
        self,
        name: str,
        chat: Chat,
        sampling: SamplingConfig,
        packed: TurnDecoder | None,
        plain: Callable[[list[np.ndarray]], Decoder],
    ) -> None:
        self._name, self._chat, self._sampling, self._packed, self._plain = name, chat, sampling, packed, plain
        self._stop_ids = set() if sampling.ignore_eos else set(chat.stop_ids)
        self._turns: dict[int, _Turn] = {}
        self._decoder: Decoder | None = packed
        self._batch: list[int] = []  # the tickets of a plain decoder's rows

    def complete(self, requests: dict[int, TurnRequest], meter: Meter, version: int) -> dict[int, Completion]:
        self._add(requests)
        ended = {}
        for _ in range(STEPS_A_CALL):
            if not self._turns:
                break
            for ticket, stopped in self._step(meter).items():
                turn, cached = self._turns.pop(ticket), self._packed.cached.pop(ticket) if self._packed else 0
                ids, logprobs = np.array(turn.ids, np.int32), np.array(turn.logprobs, np.float32)
                ended[ticket] = Completion(ids, logprobs, stopped, cached, version)
        return ended

    def close(self) -> None:
        if self._decoder:
            self._decoder.close()

    def _add(self, requests: dict[int, TurnRequest]) -> None:
        for ticket, request in requests.items():
            strings = [*self._sampling.stop, *request.stop]
            uniforms = np.random.default_rng(request.seed).random(request.max_tokens, np.float32)
            self._turns[ticket] = _Turn(
                request, uniforms, StopStrings(self._chat.tokenizer, strings) if strings else None
            )
        if self._packed:
            self._packed.make_room(max((len(one.context) + one.max_tokens for one in requests.values()), default=0))
            for is_later in (False, True):  # a later turn goes first, while its states are still kept
                contexts = {ticket: one.context for ticket, one in requests.items() if one.is_later == is_later}
                self._packed.add(contexts, first=is_later)

    def _step(self, meter: Meter) -> dict[int, bool]:
        """Gives the turns that have ended, with whether each stopped by itself."""
        if not self._packed and not any(ticket in self._turns for ticket in self._batch):
            self._batch = list(self._turns)
            self._decoder = self._plain([turn.request.context for turn in self._turns.values()])
        decoder = self._decoder
        assert decoder
        decoder.meter = meter  # the worker takes it away after each call
        logits = decoder.next_logits()
        assert logits is not None
        tickets = [row if self._packed else self._batch[row] for row in decoder.rows.tolist()]
        turns = [self._turns[ticket] for ticket in tickets]
        uniforms = torch.tensor(np.array([turn.uniforms[len(turn.ids)] for turn in turns]), device=logits.device)
        tokens, logprobs = draw_checked(logits, uniforms, self._sampling, self._name)
        ended = {}
        for ticket, turn, token, logprob in zip(tickets, turns, tokens.tolist(), logprobs.tolist(), strict=True):
            turn.ids.append(token)
            turn.logprobs.append(logprob)
            stopped = token in self._stop_ids or bool(turn.stop and turn.stop.ends(np.array(turn.ids)))
            if stopped or len(turn.ids) == turn.request.max_tokens:
                ended[ticket] = stopped
        decoder.advance(tokens, np.array([ticket not in ended for ticket in tickets]))
        return ended
