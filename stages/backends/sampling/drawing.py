"""From logits to sampled tokens."""

import numpy as np
import torch
from torch import Tensor

from conf.schema import SamplingConfig


def draw_checked(
    logits: Tensor, uniforms: Tensor, sampling: SamplingConfig, model: str
) -> tuple[np.ndarray, np.ndarray]:
    tokens, logprobs = (tensor.cpu().numpy() for tensor in draw(logits, uniforms, sampling))
    if np.isnan(logprobs).any():
        raise FloatingPointError(f"the logits of '{model}' are not finite: its weights have diverged")
    return tokens, logprobs


def draw(logits: Tensor, uniforms: Tensor, sampling: SamplingConfig) -> tuple[Tensor, Tensor]:
    """A token for each row, by inverting the cumulative distribution at its uniform number, and its log-probability."""
    greedy = sampling.temperature == 0
    logits = logits.float()
    logprobs = torch.log_softmax(logits if greedy or sampling.temperature == 1 else logits / sampling.temperature, -1)
    if greedy:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        # A GPU's fp32 running sum can step backwards. A CPU's is kept in double precision as it is.
        sums = _truncated(logprobs.exp(), sampling).cumsum(-1, dtype=None if logits.is_cpu else torch.float64)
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
