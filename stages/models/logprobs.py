"""This module turns hidden states into the log-probabilities of chosen tokens, a chunk of the logits at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.engines.allowed import TokenSet
from stages.engines.inputs import ModelInput
from stages.models.kernels import add_product, product
from stages.models.micro_batches import LOGIT_CHUNK, LOGITS_KEPT

RULED_OUT = -1e9  # a logit whose probability is exactly 0. Unlike -inf, it leaves the entropy and the gradients finite


@dataclass(frozen=True)
class LogitTransform:
    """A `LogitTransform` is what a model does to its head's outputs: it scales them, and then caps them by tanh."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        """Return the transformed logits in fp32. If `logits` is in fp32 already, it is changed in place."""
        logits = logits.float()
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


@dataclass(frozen=True)
class Targets:
    """`Targets` are the tokens to score, each with the temperature and the set that it was drawn under."""

    ids: Tensor
    temperature: float | Tensor = 1.0  # a tensor is [tokens, 1]
    allowed: Sequence[TokenSet | None] = ()

    @classmethod
    def of(cls, inputs: Sequence[ModelInput], numbers: np.ndarray, temperature: float, device: str) -> "Targets":
        """Return the targets at `numbers` among all the response tokens of `inputs`."""
        ids = np.concatenate([one.response for one in inputs])[numbers]
        targets = cls(torch.tensor(ids, dtype=torch.long, device=device), temperature)
        if any(one.temperatures is not None for one in inputs):
            each = [
                [temperature] * len(one.response) if one.temperatures is None else one.temperatures for one in inputs
            ]
            column = np.concatenate(each)[numbers, None]
            targets = replace(targets, temperature=torch.tensor(column, dtype=torch.float32, device=device))
        if any(one.allowed for one in inputs):
            sets = [tokens for one in inputs for tokens in one.allowed or [None] * len(one.response)]
            targets = replace(targets, allowed=[sets[number] for number in numbers])
        return targets

    def __getitem__(self, rows: Any) -> "Targets":
        temperature = self.temperature[rows] if isinstance(self.temperature, Tensor) else self.temperature
        allowed = [self.allowed[row] for row in np.arange(len(self.allowed))[rows]] if self.allowed else ()
        return Targets(self.ids[rows], temperature, allowed)

    def restrict(self, logits: Tensor) -> Tensor:
        """Rule out, in place, the logits of the tokens that are outside each target's set."""
        width = logits.shape[1]
        for is_complement in (False, True):
            sets = {row: one.ids for row, one in enumerate(self.allowed) if one and one.is_complement == is_complement}
            if not sets:
                continue
            flat = np.concatenate([row * width + ids[ids < width].astype(np.int64) for row, ids in sets.items()])
            listed = torch.tensor(flat, device=logits.device)
            if is_complement:
                logits.view(-1)[listed] = RULED_OUT
            else:
                kept = logits.view(-1)[listed]
                logits[list(sets)] = RULED_OUT
                logits.view(-1)[listed] = kept
        return logits


def chosen_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Targets,
    entropy: bool,
    bias: Tensor | None = None,
    transform: LogitTransform = LogitTransform(),
    alike: Tensor | None = None,
) -> Tensor:
    """Return [2, tokens]: the targets' log-probabilities, and the entropies if they are asked for.

    The ids in `alike` count as one token, so a target among them gets their whole probability. That has no gradient.
    """
    keep = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    result: Tensor = _ChosenLogprobs.apply(hidden, weight, bias, targets, transform, entropy, keep)
    if alike is not None:
        rows = torch.isin(targets.ids, alike).nonzero()[:, 0]
        for part in _chunks(hidden[rows], weight):
            logprobs, _ = _all_logprobs(hidden[rows[part]], weight, bias, transform, targets[rows[part].tolist()])
            result[0, rows[part]] = logprobs[:, alike].logsumexp(-1)
    return result


def plain_logprobs(logits: Tensor, targets: Targets, entropy: bool, alike: Tensor | None = None) -> Tensor:
    """Return what `chosen_logprobs` does, from whole logits and by autograd."""
    logprobs = torch.log_softmax(targets.restrict(logits.float() / targets.temperature), dim=-1)
    chosen = logprobs.gather(1, targets.ids[:, None])[:, 0]
    if alike is not None:
        chosen = torch.where(torch.isin(targets.ids, alike), logprobs[:, alike].logsumexp(-1), chosen)
    return torch.stack([chosen, -(logprobs.exp() * logprobs).sum(-1) if entropy else torch.zeros_like(chosen)])


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    count = -(-len(hidden) // max(1, LOGIT_CHUNK[hidden.device.type] // len(weight)))
    return [slice(len(hidden) * number // count, len(hidden) * (number + 1) // count) for number in range(count)]


def _all_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, targets: Targets
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities of the whole vocabulary, and what log_softmax took off each row."""
    logits = transform(product(hidden, weight, bias))
    if isinstance(targets.temperature, Tensor) or targets.temperature != 1:
        logits.div_(targets.temperature)
    # The shift is read off one token of each row, which must not be ruled out.
    anchor = targets.ids[:, None] if targets.allowed else torch.zeros_like(targets.ids[:, None])
    before = targets.restrict(logits).gather(1, anchor)
    return torch.log_softmax(logits, -1, out=logits), before.sub_(logits.gather(1, anchor))


class _ChosenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Targets, transform: Any, entropy: bool, keep: bool
    ) -> Tensor:
        result = hidden.new_zeros((2, len(hidden)), dtype=torch.float32)
        ctx.kept, ctx.targets, ctx.transform, ctx.entropy = {}, targets, transform, entropy
        for rows in _chunks(hidden, weight):
            logprobs, shift = _all_logprobs(hidden[rows], weight, bias, transform, targets[rows])
            result[0, rows] = logprobs.gather(1, targets.ids[rows, None])[:, 0]
            if entropy:
                result[1, rows] = -logprobs.exp().mul_(logprobs).sum(-1)
            if keep and rows.stop * len(weight) <= LOGITS_KEPT[hidden.device.type]:
                ctx.kept[rows.start] = logprobs, shift
            del logprobs  # or two chunks would exist while the next is made
        ctx.save_for_backward(hidden, weight, bias, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, result = ctx.saved_tensors
        transform = ctx.transform
        of_chosen, of_entropy = grad[:, :, None] / (ctx.targets.temperature / transform.scale)
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in _chunks(hidden, weight):
            targets = ctx.targets[rows]
            kept = ctx.kept.pop(rows.start, None)
            logprobs, shift = kept or _all_logprobs(hidden[rows], weight, bias, transform, targets)
            # The cap's slope is 1 - tanh², and the capped logits give the tanh back.
            if transform.cap:
                slope = (logprobs + shift).mul_(targets.temperature / transform.cap).square_().neg_().add_(1)
            # By a logit, the chosen log-probability changes by onehot - p, and the entropy H by -p (log p + H).
            factor = -of_chosen[rows]
            if ctx.entropy:
                factor = (logprobs + result[1, rows, None]).mul_(-of_entropy[rows]).add_(factor)
            logit_grad = logprobs.exp_().mul_(factor).scatter_add_(1, targets.ids[:, None], of_chosen[rows])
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
