"""Expert parallelism: a rank keeps a block of each layer's experts, and tokens travel to the ranks that have theirs."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stages.distributed.groups import all_to_all, consecutive_group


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

    It would take them for copies of one another, and its own support for experts averages their gradients' norms.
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
