"""From hidden states to the log-probabilities of chosen tokens, with only a chunk of the logits at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stages.models.kernels import add_product, product
from stages.models.micro_batches import LOGIT_CHUNK, LOGITS_KEPT


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's outputs: it scales them, and then caps them by tanh."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        """In fp32, and in place where `logits` is."""
        logits = logits.float()
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def chosen_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
    entropy: bool,
    bias: Tensor | None = None,
    transform: LogitTransform = LogitTransform(),
    alike: Tensor | None = None,
) -> Tensor:
    """Return [2, tokens]: the targets' log-probabilities, and the entropies if they are asked for.

    The ids in `alike` count as one token, so a target among them gets their whole probability. That has no gradient.
    """
    keep = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    result: Tensor = _ChosenLogprobs.apply(hidden, weight, bias, targets, (transform, temperature), entropy, keep)
    if alike is not None:
        rows = torch.isin(targets, alike).nonzero()[:, 0]
        for part in _chunks(hidden[rows], weight):
            logprobs, _ = _all_logprobs(hidden[rows[part]], weight, bias, transform, temperature)
            result[0, rows[part]] = logprobs[:, alike].logsumexp(-1)
    return result


def plain_logprobs(
    logits: Tensor, targets: Tensor, temperature: float, entropy: bool, alike: Tensor | None = None
) -> Tensor:
    """The same from whole logits, by autograd."""
    logprobs = torch.log_softmax(logits.float() / temperature, dim=-1)
    chosen = logprobs.gather(1, targets[:, None])[:, 0]
    if alike is not None:
        chosen = torch.where(torch.isin(targets, alike), logprobs[:, alike].logsumexp(-1), chosen)
    return torch.stack([chosen, -(logprobs.exp() * logprobs).sum(-1) if entropy else torch.zeros_like(chosen)])


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    count = -(-len(hidden) // max(1, LOGIT_CHUNK[hidden.device.type] // len(weight)))
    return [slice(len(hidden) * number // count, len(hidden) * (number + 1) // count) for number in range(count)]


def _all_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, temperature: float
) -> tuple[Tensor, Tensor]:
    """With what log_softmax took off each row."""
    logits = transform(product(hidden, weight, bias))
    if temperature != 1:
        logits.div_(temperature)
    first = logits[:, :1].clone()
    return torch.log_softmax(logits, -1, out=logits), first.sub_(logits[:, :1])


class _ChosenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, scaling: Any, entropy: bool, keep: bool
    ) -> Tensor:
        result = hidden.new_zeros((2, len(hidden)), dtype=torch.float32)
        ctx.kept, ctx.scaling, ctx.entropy = {}, scaling, entropy
        for rows in _chunks(hidden, weight):
            logprobs, shift = _all_logprobs(hidden[rows], weight, bias, *scaling)
            result[0, rows] = logprobs.gather(1, targets[rows, None])[:, 0]
            if entropy:
                result[1, rows] = -logprobs.exp().mul_(logprobs).sum(-1)
            if keep and rows.stop * len(weight) <= LOGITS_KEPT[hidden.device.type]:
                ctx.kept[rows.start] = logprobs, shift
            del logprobs  # or two chunks would exist while the next is made
        ctx.save_for_backward(hidden, weight, bias, targets, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, result = ctx.saved_tensors
        transform, temperature = ctx.scaling
        of_chosen, of_entropy = (grad / (temperature / transform.scale))[:, :, None]
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in _chunks(hidden, weight):
            logprobs, shift = ctx.kept.pop(rows.start, None) or _all_logprobs(hidden[rows], weight, bias, *ctx.scaling)
            # The cap's slope is 1 - tanh², and the capped logits give the tanh back.
            slope = transform.cap and (logprobs + shift).mul_(temperature / transform.cap).square_().neg_().add_(1)
            # By a logit, the chosen log-probability changes by onehot - p, and the entropy H by -p (log p + H).
            factor = -of_chosen[rows]
            if ctx.entropy:
                factor = (logprobs + result[1, rows, None]).mul_(-of_entropy[rows]).add_(factor)
            logit_grad = logprobs.exp_().mul_(factor).scatter_add_(1, targets[rows, None], of_chosen[rows])
            if transform.cap:
                logit_grad.mul_(slope)
            if bias_grad is not None:
                bias_grad.add_(logit_grad.sum(0))
            logit_grad = logit_grad.to(weight.dtype)
            hidden_grad[rows] = product(logit_grad, weight.T)
            if weight_grad is not None:
                add_product(weight_grad, logit_grad.T, hidden[rows].T)
        of_head = (None if total is None else total.to(weight.dtype) for total in (weight_grad, bias_grad))
        return hidden_grad, *of_head, None, None, None, None
