"""A model's FLOPs on one rank. Neither padding nor recomputation counts, and a shared prompt counts once."""

import math

import torch
from torch import nn

from stages.distributed.weights import Weights
from stages.engines.base import Meter, ModelSpec
from stages.models.architectures import body_of
from stages.models.capabilities import expert_modules, experts_per_token
from stages.models.skeleton import Skeleton


class Flops:
    def __init__(self, skeleton: Skeleton, weights: Weights, spec: ModelSpec) -> None:
        model = skeleton.model
        config, top_k = model.config.get_text_config(), experts_per_token(model)
        embeddings = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
        body = {id(parameter) for parameter in body_of(model).parameters()} - embeddings
        experts, active = expert_modules(model), 0.0
        for name, weight in weights.items():
            if name.rpartition(".")[0] in experts:
                active += math.prod(weight.shape[1:]) * (top_k or weight.shape[0])
            elif id(weight.parameter) in body and name not in skeleton.non_text:
                active += math.prod(weight.shape)
        layers, width = getattr(config, "num_hidden_layers", 0), getattr(config, "hidden_size", 0)
        self.per_token = 2 * active / spec.replica_size
        self.per_pair = 4 * layers * width / spec.replica_size
        self.per_output = 2 * width * (config.vocab_size if spec.head == "lm" else 1) / spec.sp_size
        self._passes_in_training = 2 if skeleton.lora else 3

    def count(self, meter: Meter, tokens: int, attended: int, outputs: int) -> None:
        """Add a pass to `meter`. `attended` is the number of pairs of a query and a key."""
        forward = tokens * self.per_token + attended * self.per_pair + outputs * self.per_output
        meter.tokens += tokens
        meter.flops += forward * (self._passes_in_training if torch.is_grad_enabled() else 1)
