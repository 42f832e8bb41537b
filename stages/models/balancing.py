"""The experts' balancing loss of Switch Transformers, for each row by itself, so that micro-batches do not matter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.distributed.sequence_parallel import TokenShare
from stages.engines.base import ModelSpec


def balancing_coefficient(model: Any, spec: ModelSpec) -> float:
    """Return the balancing loss's weight. By default it is on where transformers adds it: `output_router_logits`."""
    if not spec.trains:
        return 0.0
    if spec.settings.router_loss_coef is not None:
        return spec.settings.router_loss_coef
    config = model.config.get_text_config()
    if spec.head != "lm" or not getattr(config, "output_router_logits", False):
        return 0.0
    names = ("router_aux_loss_coef", "aux_loss_coef")
    found = (getattr(owner, name) for owner in (model, config) for name in names if hasattr(owner, name))
    return float(next(found, 0.0))


def balancing_losses(
    router_logits: Sequence[Tensor], top_k: int, places: list[np.ndarray], share: TokenShare
) -> Tensor:
    """Return the Switch Transformers balancing loss of each sequence alone, so that micro-batches do not matter."""
    probabilities = [logits.flatten(0, -2).float().softmax(-1) for logits in router_logits]
    chosen = [torch.zeros_like(layer).scatter_(1, layer.topk(top_k).indices, 1.0) for layer in probabilities]
    by_token = torch.stack([sum(probabilities[1:], probabilities[0]), sum(chosen[1:], chosen[0])])
    own = [torch.tensor(share.own(row)[1], device=by_token.device) for row in places]
    by_row = share.summed(torch.stack([by_token.index_select(1, at).sum(1) for at in own]))
    counts = torch.tensor([len(row) * len(router_logits) for row in places], device=by_row.device)
    means = by_row / counts[:, None, None]
    return means.prod(1).sum(-1) * means.shape[-1]
