"""These functions turn logits into sampled tokens."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conf.schema import SamplingConfig
from stages.engines.allowed import TokenSet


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
