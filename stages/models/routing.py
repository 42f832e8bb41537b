"""This module handles a mixture of experts' routers: it records their choices, replays them, and balances them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stages.distributed.parallelism import TokenShare
from stages.models.capabilities import expert_modules
from stages.uploads import upload

FREE = -1  # in place of an expert: the router chooses


class Routing:
    """`Routing` records or replays choices of shape [tokens, layers with experts, experts per token]."""

    def __init__(self, model: nn.Module) -> None:
        modules = expert_modules(model)
        self.layers = list(modules.values())
        # It stays until the next micro-batch, so a layer that is recomputed finds its own choices again.
        self.given: Tensor | None = None
        self._recorded: list[Tensor] = []
        for number, (name, experts) in enumerate(modules.items()):
            block = model.get_submodule(name.rpartition(".")[0])  # which holds the router too
            block.forward = partial(self._replaying, block.forward, number, experts.num_experts)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for experts in self.layers:
                hooks.enter_context(experts.register_forward_pre_hook(self._record, with_kwargs=True))
            hooks.callback(self._recorded.clear)
            yield

    def take(self) -> Tensor:
        """Return the choices of the one forward pass since the last call."""
        chosen = torch.stack(self._recorded, dim=1).to(torch.int16)
        self._recorded.clear()
        return chosen

    def _record(self, _experts: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        self._recorded.append((*args, *kwargs.values())[1])

    def _replaying(self, forward: Callable[..., Any], layer: int, experts: int, *args: Any, **kwargs: Any) -> Any:
        if self.given is None:
            return forward(*args, **kwargs)
        with _GivenTopK(self.given[:, layer].long(), experts):
            return forward(*args, **kwargs)


class _GivenTopK(TorchFunctionMode):
    """`_GivenTopK` overrides a router's `topk`. The router still weighs the experts itself, with gradients."""

    def __init__(self, given: Tensor, experts: int) -> None:
        super().__init__()
        self.given, self.experts = given, experts

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk):
            return result
        scores = args[0]
        if scores.shape[-1] != self.experts or result.indices.shape != self.given.shape:
            return result  # a choice among groups of experts, or within one
        indices = torch.where(self.given == FREE, result.indices, self.given)
        return type(result)((scores.gather(-1, indices), indices))


def balancing_losses(
    router_logits: Sequence[Tensor], top_k: int, places: list[np.ndarray], share: TokenShare
) -> Tensor:
    """Return the Switch Transformers balancing loss of each sequence alone, so that micro-batches do not matter."""
    probabilities = [logits.flatten(0, -2).float().softmax(-1) for logits in router_logits]
    chosen = [torch.zeros_like(layer).scatter_(1, layer.topk(top_k).indices, 1.0) for layer in probabilities]
    by_token = torch.stack([sum(probabilities[1:], probabilities[0]), sum(chosen[1:], chosen[0])])
    own = [upload(share.own(row)[1], by_token.device) for row in places]
    by_row = share.summed(torch.stack([by_token.index_select(1, at).sum(1) for at in own]))
    counts = upload([len(row) * len(router_logits) for row in places], by_row.device)
    means = by_row / counts[:, None, None]
    return means.prod(1).sum(-1) * means.shape[-1]
