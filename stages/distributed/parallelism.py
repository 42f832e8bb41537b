"""This module splits one model's work over ranks: by its tensors, by its experts, or by a micro-batch's tokens."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Function

from conf.errors import Refusal
from stages.distributed.process_group import consecutive_group, load_deepspeed
from stages.engines.base import ModelSpec
from stages.internals.deepspeed import apply_autotp

STYLES = {"colwise", "rowwise", "replicated_with_grad_allreduce"}


def split_plan(model: Any, spec: ModelSpec) -> dict[str, str]:
    """Return transformers' tensor-parallel plan. Attention and MLPs are split, and embeddings and heads are not."""
    plan = {key: style for key, style in (model.config.base_model_tp_plan or {}).items() if "embed" not in key}
    if not plan or not set(plan.values()) <= STYLES:
        raise Refusal(
            f"models.{spec.name}: a {model.config.model_type} model cannot be split by tensor parallelism. "
            "Set tensor_model_parallel_size=1, and zero_stage=3 to shard it."
        )
    return plan


def split_layers(model: Any, spec: ModelSpec) -> tuple[Callable[[], None], dict[str, int]]:
    """Split a model with no weights yet, by AutoTP. Return what to call once it has them, and the split dimensions."""
    load_deepspeed()
    before = {name: parameter.shape for name, parameter in model.named_parameters()}
    add_gradient_hooks = apply_autotp(model, split_plan(model, spec), spec.tp_size)
    return add_gradient_hooks, {
        name: dim
        for name, parameter in model.named_parameters()
        for dim, size in enumerate(parameter.shape)
        if size != before[name][dim]
    }


def split_experts(modules: dict[str, Any], size: int) -> dict[str, int]:
    """Give each rank a block of the experts of a model with no weights yet. Return each parameter's split dimension."""
    dims = {}
    for prefix, experts in modules.items():
        for name, whole in list(experts.named_parameters(recurse=False)):
            setattr(experts, name, nn.Parameter(whole[: len(whole) // size].clone(), whole.requires_grad))
            dims[f"{prefix}.{name}"] = 0
    return dims


def distribute_experts(modules: Iterable[Any], size: int) -> None:
    """Send tokens to their experts' ranks, and make the experts' loaded parameters invisible to DeepSpeed.

    DeepSpeed would take them for copies of one another, and its own experts average their gradients' norms.
    """
    for experts in modules:
        for name, parameter in list(experts.named_parameters(recurse=False)):
            delattr(experts, name)
            vars(experts)[name] = parameter
        experts.num_experts //= size
        experts.forward = partial(_exchanged, experts.forward, experts.num_experts, consecutive_group(size))


def _exchanged(forward: Callable[..., Tensor], local: int, group: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    hidden, chosen, weights = (*args, *kwargs.values())
    ranks, top_k = group.size(), chosen.shape[1]
    order = chosen.flatten().argsort(stable=True)
    going = torch.bincount(chosen.flatten(), minlength=ranks * local)
    coming = all_to_all(going, group)  # by rank, and by this rank's expert
    sent, received = torch.stack([going, coming]).view(2, ranks, local).sum(-1).tolist()
    states = all_to_all(hidden.index_select(0, order // top_k), group, sent, received)
    experts = torch.arange(local, device=hidden.device).repeat(ranks).repeat_interleave(coming, output_size=len(states))
    # One more token, so that a rank whose experts nobody chose has the same graph and gradients as its peers.
    states, experts = nn.functional.pad(states, (0, 0, 0, 1)), nn.functional.pad(experts, (0, 1))
    results = forward(states, experts[:, None], weights.new_ones(len(states), 1))[:-1]
    results = all_to_all(results, group, received, sent).index_select(0, order.argsort())
    return (results.unflatten(0, (-1, top_k)) * weights[..., None]).sum(1).to(hidden.dtype)


class TokenShare:
    """A `TokenShare` is one rank's slice of `tokens` under sequence parallelism. The last ones may end in padding."""

    def __init__(self, tokens: int, rank: int, ranks: int) -> None:
        self.tokens, self.rank, self.ranks = tokens, rank % ranks, ranks
        self.length = math.ceil(tokens / ranks)
        self.start = self.rank * self.length
        self.group = consecutive_group(ranks) if ranks > 1 else None

    def of(self, values: Tensor, padding: int = 0) -> Tensor:
        return self._padded(values, padding)[self.start : self.start + self.length]

    def own(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the `places` that lie in this slice, and where in it they lie."""
        numbers = np.flatnonzero((places >= self.start) & (places < self.start + self.length))
        return numbers, places[numbers] - self.start

    def summed(self, tensor: Tensor) -> Tensor:
        return tensor if self.group is None else _AllSum.apply(tensor, self.group)

    def joined(self, part: Tensor, numbers: Tensor, count: int, dim: int) -> Tensor:
        """Join all ranks' results into `count` along `dim`. This rank's `part` has those at `numbers`."""
        if self.group is None:
            return part
        shape = [count if axis == dim else size for axis, size in enumerate(part.shape)]
        return self.summed(part.new_zeros(shape).index_copy(dim, numbers, part))

    def attention(self, attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Wrap `attend`, so that in attention each rank has all the tokens of some of the heads."""
        return attend if self.group is None else partial(self._attend, attend)

    def _attend(
        self, attend: Callable[..., Tensor], layer: int, query: Tensor, key: Tensor, value: Tensor, options: Any
    ) -> Tensor:
        if (copies := math.lcm(key.shape[1], self.ranks) // key.shape[1]) > 1:  # so that each rank gets whole heads
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        by_rank = [state.unflatten(1, (self.ranks, -1)).transpose(0, 1) for state in (query, key, value)]
        whole = all_to_all(torch.cat(by_rank, dim=2), self.group).flatten(0, 1)[: self.tokens]
        if options.sinks is not None:
            options = replace(options, sinks=options.sinks.chunk(self.ranks)[self.rank])
        output = attend(layer, *whole.split([state.shape[2] for state in by_rank], dim=1), options)
        by_head = all_to_all(self._padded(output).unflatten(0, (self.ranks, -1)), self.group)
        return by_head.transpose(0, 1).flatten(1, 2)

    def _padded(self, values: Tensor, padding: int = 0) -> Tensor:
        missing = self.length * self.ranks - self.tokens
        return torch.cat([values, values.new_full((missing, *values.shape[1:]), padding)]) if missing else values


def all_to_all(tensor: Tensor, group: Any, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """Exchange slices of the first dimension, with gradients: equal ones, or of the sizes `sent` and `received`."""
    return _AllToAll.apply(tensor, group, sent, received)


class _AllToAll(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.back = group, received, sent
        result = tensor.new_empty((len(tensor) if received is None else sum(received), *tensor.shape[1:]))
        # Timing decides by a collective's size when to probe, so it takes only those of one size on all ranks.
        library = load_deepspeed().comm if received is None else dist
        library.all_to_all_single(result, tensor.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(grad, *ctx.back), None, None, None


class _AllSum(Function):
    """`_AllSum` sums over ranks that all compute the same loss from it, so each already has the whole gradient."""

    @staticmethod
    def forward(_ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        total = tensor.contiguous().clone()
        load_deepspeed().comm.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
