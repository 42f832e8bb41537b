"""From hidden states to the log-probabilities of chosen tokens, with only a chunk of the logits at a time."""

from typing import Any

import torch
from torch import Tensor

from stages.models.kernels import product
from stages.models.micro_batches import LOGIT_CHUNK, LOGITS_KEPT

BAND = 4096  # of the vocabulary: a CPU adds that much of the gradient up while it is still in cache


def chosen_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
    """[2, tokens]: the targets' log-probabilities, and the entropies if they are asked for."""
    keep = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    result: Tensor = _ChosenLogprobs.apply(hidden, weight, targets, temperature, entropy, keep)
    return result


def plain_logprobs(logits: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
    """The same from whole logits, by autograd."""
    logprobs = torch.log_softmax(logits.float() / temperature, dim=-1)
    chosen = logprobs.gather(1, targets[:, None])[:, 0]
    return torch.stack([chosen, -(logprobs.exp() * logprobs).sum(-1) if entropy else torch.zeros_like(chosen)])


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    count = -(-len(hidden) // max(1, LOGIT_CHUNK[hidden.device.type] // len(weight)))
    return [slice(len(hidden) * number // count, len(hidden) * (number + 1) // count) for number in range(count)]


def _all_logprobs(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = product(hidden, weight).float()
    if temperature != 1:
        logits.div_(temperature)
    return torch.log_softmax(logits, -1, out=logits)


class _ChosenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, entropy: bool, keep: bool
    ) -> Tensor:
        result = hidden.new_zeros((2, len(hidden)), dtype=torch.float32)
        ctx.kept, ctx.temperature, ctx.entropy = {}, temperature, entropy
        for rows in _chunks(hidden, weight):
            logprobs = _all_logprobs(hidden[rows], weight, temperature)
            result[0, rows] = logprobs.gather(1, targets[rows, None])[:, 0]
            if entropy:
                result[1, rows] = -logprobs.exp().mul_(logprobs).sum(-1)
            if keep and rows.stop * len(weight) <= LOGITS_KEPT[hidden.device.type]:
                ctx.kept[rows.start] = logprobs
        ctx.save_for_backward(hidden, weight, targets, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, result = ctx.saved_tensors
        of_chosen, of_entropy = (grad / ctx.temperature)[:, :, None]
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in _chunks(hidden, weight):
            logprobs = ctx.kept.pop(rows.start, None)
            if logprobs is None:
                logprobs = _all_logprobs(hidden[rows], weight, ctx.temperature)
            # By a logit, the chosen log-probability changes by onehot - p, and the entropy H by -p (log p + H).
            factor = -of_chosen[rows]
            if ctx.entropy:
                factor = (logprobs + result[1, rows, None]).mul_(-of_entropy[rows]).add_(factor)
            logit_grad = logprobs.exp_().mul_(factor).scatter_add_(1, targets[rows, None], of_chosen[rows])
            logit_grad = logit_grad.to(weight.dtype)
            hidden_grad[rows] = product(logit_grad, weight.T)
            if weight_grad is not None:
                band = BAND if hidden.is_cpu else len(weight)
                for total, columns in zip(weight_grad.split(band), logit_grad.split(band, 1), strict=True):
                    total.add_(product(columns.T, hidden[rows].T))
        return hidden_grad, None if weight_grad is None else weight_grad.to(weight.dtype), None, None, None, None
