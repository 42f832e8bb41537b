"""Process groups within a worker group, and the differentiable collectives that run on them."""

from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

from stages.distributed.process_group import load_deepspeed
from stages.internals.torch import group_timeout


def consecutive_group(size: int) -> Any:
    """Return this rank's group of `size` consecutive ranks. The first call for a size is a collective of all."""
    return _own_group(tuple(range(first, first + size) for first in range(0, dist.get_world_size(), size)))


def strided_group(stride: int) -> Any:
    """Return the group of the ranks that have this rank's place in their `consecutive_group(stride)`."""
    return _own_group(tuple(range(first, dist.get_world_size(), stride) for first in range(stride)))


@cache
def _own_group(partition: tuple[range, ...]) -> Any:
    if len(partition) == 1:
        return dist.group.WORLD
    return dist.new_subgroups_by_enumeration(list(map(list, partition)), timeout=group_timeout())[0]


def all_to_all(tensor: Tensor, group: Any, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """Exchange slices of the first dimension, with gradients: equal ones, or of the sizes `sent` and `received`."""
    result: Tensor = _AllToAll.apply(tensor, group, sent, received)
    return result


def all_sum(tensor: Tensor, group: Any) -> Tensor:
    """For a result from which every rank computes the same loss, so that each already has the whole gradient."""
    result: Tensor = _AllSum.apply(tensor, group)
    return result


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
    @staticmethod
    def forward(_ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        total = tensor.contiguous().clone()
        load_deepspeed().comm.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
