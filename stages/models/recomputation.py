"""Trades time for memory: what is recomputed keeps only its input for the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from stages.internals.deepspeed import gather_as_one
from stages.models.capabilities import dense_mlps, expert_modules


def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # ZeRO-3 changes the shapes of parameters between the two runs, which torch's check would take for a fault.
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, determinism_check="none", **kwargs)


def recompute_layers(model: nn.Module) -> None:
    """transformers' own switch works only in training mode, which would bring dropout back."""
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(recomputed, layer.forward)


def recompute_experts(model: nn.Module) -> None:
    """For ZeRO-3. Their products save views of the weights, which would keep every layer's gathered until backward."""
    for experts in expert_modules(model).values():
        experts.forward = partial(recomputed, experts.forward)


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
