"""For a block that calls only the chosen experts of a list. ZeRO needs all ranks' gradients in one order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def give_gradients_to_all(block: nn.Module) -> None:
    block.forward = partial(_forward, block, block.forward)


def _forward(block: nn.Module, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    trained = [parameter for parameter in block.parameters() if parameter.requires_grad]
    return forward(_ZeroGradients.apply(hidden, *trained), *args, **kwargs)


class _ZeroGradients(torch.autograd.Function):
    """`_ZeroGradients` is first in a block, and so last in backward, where it completes all gradients at once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *parameters: Tensor) -> Tensor:
        ctx.layouts = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *(grad.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.layouts)
