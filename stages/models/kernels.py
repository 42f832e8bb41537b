"""This module has forms of the costly layers that take less time or memory."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from stages.internals.deepspeed import gather_as_one
from stages.internals.torch import onednn_linear, onednn_weight
from stages.models.capabilities import dense_mlps, expert_modules

LINEAR = (nn.Linear, Conv1D)
ONEDNN_ABOVE = 1 << 16  # elements; for a smaller weight, choosing a kernel costs more than it saves
WIDE_FROM = 1 << 14  # the outputs from which a layer counts as wide, as a head is
BAND = 4096  # the rows of a product that a CPU adds up at a time, while they are still in its cache


def replace_layers(model: nn.Module, fast: bool, norms: bool, sharded: bool) -> None:
    for layer in model.modules():
        kind = type(layer).__name__
        if type(layer) in LINEAR and (sharded or (fast and layer.weight.is_cpu)):
            layer.forward = partial(_linear, layer, fast)
        elif fast and kind == "NewGELUActivation":
            layer.forward = partial(nn.functional.gelu, approximate="tanh")
        elif norms and kind.endswith("RMSNorm") and _is_plain_rms_norm(layer):
            layer.forward = partial(_rms_norm, layer)


def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `forward` under gradient checkpointing, which keeps only its inputs for the backward pass."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # ZeRO-3 changes the shapes of parameters between the two runs, which torch's check would take for a fault.
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, determinism_check="none", **kwargs)


def tile_mlps(model: nn.Module, tokens: int, shards_weights: bool) -> None:
    """Run each MLP, and each layer's experts, on `tokens` tokens at a time."""
    for mlp in dense_mlps(model).values():
        mlp.forward = partial(_tiled, mlp.forward, tokens)
        if shards_weights:  # or it would gather once for each tile, and ranks have different numbers of them
            gather_as_one(mlp)
    for experts in expert_modules(model).values():
        experts.forward = partial(_tiled, experts.forward, tokens)


def _tiled(forward: Callable[..., Tensor], tokens: int, *args: Tensor, **kwargs: Tensor) -> Tensor:
    inputs = (*args, *kwargs.values())
    tiles = zip(*(tensor.split(tokens, dim=-2) for tensor in inputs), strict=True)
    return torch.cat([recomputed(forward, *tile) for tile in tiles], dim=-2)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, fast: bool = True) -> Tensor:
    """Return `left @ right.T + bias`."""
    if fast and left.numel() and _prefers_onednn(right):
        return onednn_linear(left, right, bias)
    return nn.functional.linear(left, right, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """Add `left @ right.T` to `total`, with no temporary of that size on a CPU or where the dtypes match.

    The first product overwrites `total`, which therefore needs no zeros.
    """
    if total.dtype == left.dtype and not _prefers_onednn(right):
        total.addmm_(left, right.T, beta=0 if is_first else 1)
        return
    band = BAND if total.is_cpu else len(total)
    for part, rows in zip(total.split(band), left.split(band), strict=True):
        (part.copy_ if is_first else part.add_)(product(rows, right))


@contextmanager
def prepacked(model: nn.Module, rows: int) -> Iterator[None]:
    """Keep a copy of each weight in oneDNN's layout. With few rows, rearranging one costs as much as using it."""
    linear: list[Any] = [layer for layer in model.modules() if type(layer) in LINEAR]
    layers = [layer for layer in linear if _suits_onednn(layer.weight)]
    try:
        for layer in layers:
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            layer.packed = onednn_weight(weight, rows)
        yield
    finally:
        for layer in layers:
            layer.packed = None


def _suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= ONEDNN_ABOVE and _has_onednn()


@cache
def _has_onednn() -> bool:
    # oneDNN keeps half a megabyte of code for each shape, and most micro-batches have a new one. Its limit is 1024.
    # What it keeps from a training pass also splits the heap's free blocks. On Intel's CPUs only decoding uses it.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256" if _is_intel() else "32")
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _prefers_onednn(weight: Tensor) -> bool:
    """Return whether oneDNN beats MKL, which uses AVX-512 and stays fast on wide outputs only on Intel's CPUs.

    Timing the two would make results vary by run.
    """
    if not _suits_onednn(weight) or _is_intel():
        return False
    return len(weight) >= WIDE_FROM or torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def _is_intel() -> bool:
    description = Path("/proc/cpuinfo")
    return not description.exists() or "GenuineIntel" in description.read_text()


def _linear(layer: Any, fast: bool, inputs: Tensor) -> Tensor:
    if getattr(layer, "packed", None) is not None:
        return onednn_linear(inputs, layer.packed, layer.bias)
    return _Linear.apply(inputs, layer.weight, layer.bias, isinstance(layer, Conv1D), fast)


class _Linear(torch.autograd.Function):
    """`_Linear` saves the parameter itself. torch saves a view, which would keep ZeRO-3's gathered weight alive."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, fast: bool) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        ctx.transposed, ctx.fast = transposed, fast
        # Detached, since a view that a custom function returns cannot be changed in place.
        return product(inputs, weight.T if transposed else weight, bias, fast).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        flat = grad.flatten(0, -2)
        grads: list[Tensor | None] = [None] * 5
        if ctx.needs_input_grad[0]:
            grads[0] = product(grad, weight if ctx.transposed else weight.T, fast=ctx.fast)
        if ctx.needs_input_grad[1]:
            left, right = (inputs.flatten(0, -2), flat) if ctx.transposed else (flat, inputs.flatten(0, -2))
            grads[1] = product(left.T, right.T, fast=ctx.fast)
        if ctx.needs_input_grad[2]:
            grads[2] = flat.sum(0)
        return tuple(grads)


def _is_plain_rms_norm(layer: Any) -> bool:
    """Return whether `layer` computes the usual RMSNorm on a few numbers. Architectures differ under that name."""
    states, weight = torch.linspace(-1, 3, 16).view(2, 8), torch.linspace(0.5, 2, 8)
    try:
        found = torch.func.functional_call(layer, {"weight": weight}, states)
        return torch.allclose(found, nn.functional.rms_norm(states, (8,), weight, layer.variance_epsilon), atol=1e-6)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _rms_norm(layer: Any, hidden: Tensor) -> Tensor:
    return nn.functional.rms_norm(hidden, hidden.shape[-1:], layer.weight, layer.variance_epsilon)
