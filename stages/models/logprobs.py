"""This module turns hidden states into the log-probabilities of chosen tokens, a chunk of the logits at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.engines.allowed import TokenSet
from stages.engines.inputs import ModelInput
from stages.models.fusing import liger
from stages.models.kernels import add_product, product
from stages.models.micro_batches import LOGIT_CHUNK, LOGITS_KEPT
from stages.uploads import upload

RULED_OUT = -1e9  # a logit whose probability is exactly 0. Unlike -inf, it leaves the entropy and the gradients finite


@dataclass(frozen=True)
class LogitTransform:
    """A `LogitTransform` is what a model does to its head's outputs: it scales them, and then caps them by tanh."""

    scale: float = 1.0
    cap: float | None = None
    fused: bool = False  # whether Liger's kernel may apply it, with the softmax. `PathProbe` decides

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
        targets = cls(upload(ids, device, torch.long), temperature)
        if any(one.temperatures is not None for one in inputs):
            each = [
                [temperature] * len(one.response) if one.temperatures is None else one.temperatures for one in inputs
            ]
            column = np.concatenate(each)[numbers, None]
            targets = replace(targets, temperature=upload(column, device, torch.float32))
        if any(one.allowed for one in inputs):
            sets = [tokens for one in inputs for tokens in one.allowed or [None] * len(one.response)]
            targets = replace(targets, allowed=[sets[number] for number in numbers])
        return targets

    def __getitem__(self, rows: slice) -> "Targets":
        temperature = self.temperature[rows] if isinstance(self.temperature, Tensor) else self.temperature
        return Targets(self.ids[rows], temperature, self.allowed[rows])

    def restrict(self, logits: Tensor) -> Tensor:
        """Rule out, in place, the logits of the tokens that are outside each target's set."""
        width = logits.shape[1]
        for is_complement in (False, True):
            sets = {row: one.ids for row, one in enumerate(self.allowed) if one and one.is_complement == is_complement}
            if not sets:
                continue
            flat = np.concatenate([row * width + ids[ids < width].astype(np.int64) for row, ids in sets.items()])
            listed = upload(flat, logits.device)
            if is_complement:
                logits.view(-1).index_fill_(0, listed, RULED_OUT)
            else:
                kept = logits.view(-1)[listed]
                logits.index_fill_(0, upload(list(sets), logits.device), RULED_OUT)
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
    if keep and alike is not None:
        raise ValueError("tokens that count as one have no gradient")
    # The kernel gives no entropy. It has one cap for all rows, which would also lift the logits that are ruled out.
    suits_the_cap = not (transform.cap and (targets.allowed or isinstance(targets.temperature, Tensor)))
    if transform.fused and suits_the_cap and not entropy and alike is None:
        return _FusedLogprobs.apply(hidden, weight, bias, targets, transform, keep)
    return _ChosenLogprobs.apply(hidden, weight, bias, targets, transform, entropy, alike, keep)


def plain_logprobs(logits: Tensor, targets: Targets, entropy: bool, alike: Tensor | None = None) -> Tensor:
    """Return what `chosen_logprobs` does, from whole logits and by autograd."""
    logprobs = torch.log_softmax(targets.restrict(logits.float() / targets.temperature), dim=-1)
    chosen = _chosen(logprobs, targets.ids, alike)
    return torch.stack([chosen, -(logprobs.exp() * logprobs).sum(-1) if entropy else torch.zeros_like(chosen)])


def _chosen(logprobs: Tensor, ids: Tensor, alike: Tensor | None) -> Tensor:
    chosen = logprobs.gather(1, ids[:, None])[:, 0]
    if alike is None:
        return chosen
    return torch.where((ids[:, None] == alike).any(1), logprobs[:, alike].logsumexp(-1), chosen)


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    count = -(-len(hidden) // max(1, LOGIT_CHUNK[hidden.device.type] // len(weight)))
    return [slice(len(hidden) * number // count, len(hidden) * (number + 1) // count) for number in range(count)]


def _room_for_gradient(weight: Tensor, hidden: Tensor) -> Tensor:
    """Return the tensor that the chunks of `hidden` add the head's gradient to. A rank may have no chunk at all."""
    return (torch.empty_like if len(hidden) else torch.zeros_like)(weight, dtype=torch.float32)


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
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        transform: LogitTransform,
        entropy: bool,
        alike: Tensor | None,
        keep: bool,
    ) -> Tensor:
        result = hidden.new_zeros((2, len(hidden)), dtype=torch.float32)
        ctx.kept, ctx.targets, ctx.transform, ctx.entropy = {}, targets, transform, entropy
        for rows in _chunks(hidden, weight):
            logprobs, shift = _all_logprobs(hidden[rows], weight, bias, transform, targets[rows])
            result[0, rows] = _chosen(logprobs, targets.ids[rows], alike)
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
        weight_grad = _room_for_gradient(weight, hidden) if ctx.needs_input_grad[1] else None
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
                add_product(weight_grad, logit_grad.T, hidden[rows].T, rows.start == 0)
        of_head = (None if total is None else total.to(weight.dtype) for total in (weight_grad, bias_grad))
        return hidden_grad, *of_head, None, None, None, None, None


def _fused_chunk(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, targets: Targets, keep: bool
) -> tuple[Tensor, Tensor | None]:
    """Return each target's cross-entropy and, with `keep`, its gradient by the scaled logits."""
    logits, scale = product(hidden, weight, bias), transform.scale / targets.temperature
    if isinstance(scale, Tensor) or scale != 1:
        logits = logits.float().mul_(scale)  # in bf16 this would round again, which the sampler does not
    cap = transform.cap / float(targets.temperature) if transform.cap else None
    losses = liger().cross_entropy(targets.restrict(logits), targets.ids, cap, keep)
    return losses, logits.to(weight.dtype) if keep else None


class _FusedLogprobs(torch.autograd.Function):
    """`_FusedLogprobs` has Liger's kernel turn a chunk of logits into its own gradient, in the forward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Targets, transform: LogitTransform, keep: bool
    ) -> Tensor:
        result = hidden.new_zeros((2, len(hidden)), dtype=torch.float32)
        ctx.kept, ctx.targets, ctx.transform = {}, targets, transform
        for rows in _chunks(hidden, weight):
            is_kept = keep and rows.stop * len(weight) <= LOGITS_KEPT[hidden.device.type]
            losses, ctx.kept[rows.start] = _fused_chunk(hidden[rows], weight, bias, transform, targets[rows], is_kept)
            result[0, rows] = -losses
        ctx.save_for_backward(hidden, weight, bias)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        # Each token's factor scales its hidden state and not its logits, which saves a pass over the vocabulary.
        factor = -grad[0, :, None] * (ctx.transform.scale / ctx.targets.temperature)
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        hidden_grad = torch.empty_like(hidden)
        weight_grad = _room_for_gradient(weight, hidden) if ctx.needs_input_grad[1] else None
        for rows in _chunks(hidden, weight):
            logit_grad = ctx.kept.pop(rows.start, None)
            if logit_grad is None:
                _, logit_grad = _fused_chunk(hidden[rows], weight, bias, ctx.transform, ctx.targets[rows], True)
            assert logit_grad is not None
            hidden_grad[rows] = product(logit_grad, weight.T) * factor[rows]
            if weight_grad is not None:
                scaled = (hidden[rows] * factor[rows]).to(weight.dtype)
                add_product(weight_grad, logit_grad.T, scaled.T, rows.start == 0)
            if bias_grad is not None:
                bias_grad.add_(factor[rows, 0].to(weight.dtype) @ logit_grad)
        of_head = (None if total is None else total.to(weight.dtype) for total in (weight_grad, bias_grad))
        return hidden_grad, *of_head, None, None, None
