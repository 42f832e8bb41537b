"""The built-in generator."""

import math
from dataclasses import replace

import numpy as np
import torch

from conf.schema import SamplingConfig
from stages.backends.forward.torch_engine import TorchEngine
from stages.backends.sampling.decoding import Decoder, PackedDecoder
from stages.backends.sampling.drawing import draw_checked
from stages.backends.sampling.kv_cache import KVCache
from stages.backends.sampling.plain_decoding import Batching, PlainDecoder, choose_batching
from stages.backends.sampling.turn_decoding import TurnDecoder
from stages.backends.sampling.turns import Turns
from stages.batch import Ragged
from stages.chat.stop_strings import StopStrings
from stages.distributed.offload import release_memory
from stages.engines.base import Completion, Generated, Instalment, ModelSpec, Part, RankContext, TurnRequest
from stages.model_files.metadata import positions, rope_switch
from stages.models.capabilities import experts_per_token


class Sampler(TorchEngine):
    def __init__(self, spec: ModelSpec, rank_context: RankContext, shared: TorchEngine | None = None) -> None:
        super().__init__(spec, rank_context, shared)
        if self.owner.spec.sharded_forward:
            raise ValueError(f"'{spec.name}' cannot sample from '{spec.shares}', whose weights ZeRO-3 has sharded")
        network = self.network
        # A graph cannot hold a choice that the host makes from the data, as experts and a switching RoPE do.
        is_static = not experts_per_token(network.model) and network.rope_switch == math.inf
        self.cache = KVCache(network, graphs=rank_context.device == "cuda" and spec.tp_size == 1 and is_static)
        self._turns: Turns | None = None
        with self.inferring():
            self.batching: Batching | None = (
                None if network.packed and network.has_even_layers else choose_batching(network)
            )
        if self.batching == "uncached":
            family = self.network.model.config.model_type
            self.warnings.append(
                f"A {family} model's cache gives other logits in a batch, so it generates without. That is slow."
            )

    def generate(
        self, prompt_ids: Ragged, seeds: np.ndarray, sampling: SamplingConfig, begun: Ragged | None = None
    ) -> Generated:
        self.require("kv_cache")
        longest = np.minimum(sampling.max_new_tokens, self.network.max_length - prompt_ids.lengths).astype(np.int64)
        if len(prompt_ids) and (longest.min() < 1 or prompt_ids.lengths.min() < 1):
            raise ValueError(
                f"a prompt must have 1 token or more, and fewer than the model's {self.network.max_length}"
            )
        instalment = Instalment.of(prompt_ids, begun, sampling, longest)
        starts = instalment.begun.lengths
        ends = starts + instalment.limits
        shape = (len(prompt_ids), int(ends.max(initial=0)))
        # A token's draw follows from its place in the response, in whichever instalment it comes.
        draws = [np.random.default_rng(int(seed)).random(shape[1], np.float32) for seed in seeds]
        uniforms = np.array(draws).reshape(shape)
        tokens, logprobs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        is_begun = np.arange(shape[1]) < starts[:, None]
        tokens[is_begun] = instalment.begun.values
        lengths, stopped = starts.copy(), np.zeros(len(prompt_ids), bool)
        stop_ids = np.zeros(0) if sampling.ignore_eos else np.array(self.chat.stop_ids)
        stop = StopStrings(self.chat.tokenizer, sampling.stop) if sampling.stop else None

        with self.inferring(), self._decoder(instalment.contexts, instalment.limits) as decoder:
            experts = decoder.record_experts() if self.config.algorithm.replay_routing else None
            while (logits := decoder.next_logits()) is not None:
                rows = decoder.rows
                at = (rows, lengths[rows])
                numbers = torch.tensor(uniforms[at], device=logits.device)
                tokens[at], logprobs[at] = draw_checked(logits, numbers, sampling, self.spec.name)
                stopped[rows] = np.isin(tokens[at], stop_ids)
                lengths[rows] += 1
                if stop:
                    stopped[rows] |= [stop.ends(tokens[row, : lengths[row]]) for row in rows]
                decoder.advance(tokens[at], ~stopped[rows] & (lengths[rows] < ends[rows]))
        is_new, counts = ~is_begun & (np.arange(shape[1]) < lengths[:, None]), lengths - starts
        reasons = instalment.reasons(stopped, counts)
        generated = Generated(Ragged(tokens[is_new], counts), Ragged(logprobs[is_new], counts), reasons, self.version)
        if experts is None:
            return generated
        # A begun response has the experts of all its tokens but the last from its earlier instalments.
        routed = [np.concatenate(experts[row])[-count if starts[row] else 0 :] for row, count in enumerate(counts)]
        return replace(generated, experts=Ragged.from_rows(routed, np.int16))

    def begin_turns(self, sampling: SamplingConfig, rows: int) -> float:
        self.end_turns()
        self.require("kv_cache")
        stored = self.network.model.config.to_dict()
        most = min(positions(stored), rope_switch(stored))
        longest, packed = int(min(self.config.longest_sample, most)), None
        if not self.batching:
            budget = self.config.runtime.max_tokens_per_pass
            with self.inferring():
                packed = TurnDecoder(self.cache, self.meter, min(self.batch_size, rows), longest, budget)
        self._turns = Turns(self.spec.name, self.chat, sampling, packed, self._plain_decoder)
        return most

    def complete(self, requests: dict[int, TurnRequest]) -> dict[int, Completion]:
        assert self._turns
        with self.inferring():
            return self._turns.complete(requests, self.meter, self.version)

    def end_turns(self) -> None:
        if self._turns:
            self._turns.close()
        self._turns = None

    def _plain_decoder(self, prompts: list[np.ndarray]) -> Decoder:
        assert self.batching
        return PlainDecoder(self.network, self.meter, prompts, self.batch_size, self.batching)

    def _decoder(self, prompts: list[np.ndarray], limits: np.ndarray) -> Decoder:
        if self.batching:
            return self._plain_decoder(prompts)
        longest = max((len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)), default=0)
        budget = self.config.runtime.max_tokens_per_pass
        return PackedDecoder(self.cache, self.meter, prompts, min(self.batch_size, len(prompts)), int(longest), budget)

    def decode(self, token_ids: Ragged) -> tuple[str, ...]:
        return tuple(map(self.chat.decode, token_ids.tolist()))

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
