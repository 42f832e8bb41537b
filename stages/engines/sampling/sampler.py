"""The built-in generator."""

import numpy as np
import torch
from torch import Tensor

from conf.schema import SamplingConfig
from stages.batch import Ragged
from stages.chat.stop_strings import StopStrings
from stages.distributed.offload import release_memory
from stages.engines.base import Generated, Instalment, ModelSpec, Part, RankContext
from stages.engines.forward.torch_engine import TorchEngine
from stages.engines.sampling.decoding import Decoder, PackedDecoder
from stages.engines.sampling.kv_cache import KVCache
from stages.engines.sampling.plain_decoding import Batching, PlainDecoder, choose_batching


def draw(logits: Tensor, uniforms: Tensor, sampling: SamplingConfig) -> tuple[Tensor, Tensor]:
    """A token for each row, by inverting the cumulative distribution at its uniform number, and its log-probability."""
    greedy = sampling.temperature == 0
    logits = logits.float()
    logprobs = torch.log_softmax(logits if greedy or sampling.temperature == 1 else logits / sampling.temperature, -1)
    if greedy:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        # A GPU's fp32 running sum can step backwards. A CPU's is kept in double precision as it is.
        sums = _truncated(logprobs.exp(), sampling).cumsum(-1, dtype=torch.float64 if logits.is_cuda else None)
        tokens = torch.searchsorted(sums, uniforms[:, None] * sums[:, -1:], right=True).clamp_(max=sums.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _truncated(probabilities: Tensor, sampling: SamplingConfig) -> Tensor:
    """Zero outside the top k, and outside the top p of those."""
    vocabulary = probabilities.shape[1]
    count = min(sampling.top_k or vocabulary, vocabulary)
    if count == vocabulary and sampling.top_p == 1:
        return probabilities
    top, tokens = probabilities.topk(count)
    if sampling.top_p < 1:
        sums = top.cumsum(-1)
        top = top.masked_fill(sums - top >= sampling.top_p * sums[:, -1:], 0)
    return torch.zeros_like(probabilities).scatter_(1, tokens, top)


class Sampler(TorchEngine):
    def __init__(self, spec: ModelSpec, rank_context: RankContext, shared: TorchEngine | None = None) -> None:
        super().__init__(spec, rank_context, shared)
        if self.owner.spec.sharded_forward:
            raise ValueError(f"'{spec.name}' cannot sample from '{spec.shares}', whose weights ZeRO-3 has sharded")
        self.cache = KVCache(self.network, graphs=rank_context.device == "cuda" and spec.tp_size == 1)
        with self.inferring():
            self.batching: Batching | None = None if self.network.packed else choose_batching(self.network)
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
            while (logits := decoder.next_logits()) is not None:
                rows = decoder.rows
                at = (rows, lengths[rows])
                drawn = draw(logits, torch.tensor(uniforms[at], device=logits.device), sampling)
                tokens[at], logprobs[at] = (tensor.cpu().numpy() for tensor in drawn)
                if np.isnan(logprobs[at]).any():
                    raise FloatingPointError(
                        f"the logits of '{self.spec.name}' are not finite: its weights have diverged"
                    )
                stopped[rows] = np.isin(tokens[at], stop_ids)
                lengths[rows] += 1
                if stop:
                    stopped[rows] |= [stop.ends(tokens[row, : lengths[row]]) for row in rows]
                decoder.advance(tokens[at], ~stopped[rows] & (lengths[rows] < ends[rows]))
        is_new, counts = ~is_begun & (np.arange(shape[1]) < lengths[:, None]), lengths - starts
        reasons = instalment.reasons(stopped, counts)
        return Generated(Ragged(tokens[is_new], counts), Ragged(logprobs[is_new], counts), reasons, self.version)

    def _decoder(self, prompts: list[np.ndarray], limits: np.ndarray) -> Decoder:
        if self.batching:
            return PlainDecoder(self.network, self.meter, prompts, self.batch_size, self.batching)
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
