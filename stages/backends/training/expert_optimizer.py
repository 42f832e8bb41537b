"""`ExpertOptimizer` is AdamW for experts under expert parallelism. Ranks with the same experts shard it like ZeRO-2."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from conf.schema.optimizer import OptimizerConfig
from stages.distributed.process_group import load_deepspeed, strided_group
from stages.distributed.weights import Weight
from stages.engines.base import ModelSpec, RankContext
from stages.internals.deepspeed import MOMENTS, Fragment, create_moments, set_hyperparameters, squared_norm
from stages.internals.torch import divide_gradients


class ExpertOptimizer:
    def __init__(self, weights: list[Weight], spec: ModelSpec, rank_context: RankContext) -> None:
        self._context, self._group = rank_context, strided_group(spec.ep_size)
        self._copies, self._copy = rank_context.world_size // spec.ep_size, rank_context.rank // spec.ep_size
        device = "cpu" if spec.settings.optimizer.offload else rank_context.device
        self._masters: dict[Weight, Tensor] = {}
        self.gradients: dict[Weight, Tensor] = {}
        for weight in weights:
            master = self._padded(weight.held).chunk(self._copies)[self._copy].to(device, torch.float32, copy=True)
            self._masters[weight] = master
            master.grad = self.gradients[weight] = torch.zeros_like(master)
            weight.parameter.register_post_accumulate_grad_hook(partial(self._accumulate, master.grad))
        self.adamw = torch.optim.AdamW(self._masters.values(), fused=True)
        create_moments(self.adamw, self._masters.values())

    def gradient_norm(self) -> Tensor:
        """Return the norm of the experts' gradients over all ranks."""
        in_rows = (grad.view(-1, math.gcd(len(grad), 4096)) for grad in self.gradients.values())
        square = torch.stack([squared_norm(grad) for grad in in_rows]).sum().to(self._context.device)
        load_deepspeed().comm.all_reduce(square)
        return square.sqrt()

    def step(self, settings: OptimizerConfig, lr: float, norm: float) -> None:
        """Step with gradients clipped by `norm`, the whole model's. If that is not finite, only clear them."""
        if math.isfinite(norm):
            set_hyperparameters(self.adamw, settings, lr)
            excess = (norm + 1e-6) / settings.clip_grad if settings.clip_grad else 0.0
            divide_gradients(self.adamw, next(self.state()).new_tensor(excess) if excess > 1 else None)
            self.adamw.step()
            for weight, master in self._masters.items():
                own = master.to(weight.held)
                whole = own.new_empty(len(own) * self._copies)
                load_deepspeed().comm.all_gather_into_tensor(whole, own, group=self._group)
                weight.held.view(-1).copy_(whole[: weight.held.numel()])
        for grad in self.gradients.values():
            grad.zero_()

    def fragment(self, weight: Weight) -> Fragment | None:
        master = self._masters[weight]
        start = self._copy * len(master)
        stop = min(start + len(master), weight.held.numel())
        states = {"master": master, **{name: self.adamw.state[master][name] for name in MOMENTS}}
        return Fragment(start, stop, {name: s[: stop - start] for name, s in states.items()}) if stop > start else None

    def state(self) -> Iterator[Tensor]:
        for master in self._masters.values():
            yield from (master, *(self.adamw.state[master][name] for name in MOMENTS))

    def _accumulate(self, total: Tensor, parameter: Tensor) -> None:
        """Add this rank's shard of a gradient to `total`. As in DeepSpeed, it is the mean over all ranks."""
        assert parameter.grad is not None
        own = whole = self._padded(parameter.grad).float()
        parameter.grad = None
        if self._copies > 1:
            own = whole.new_empty(len(total))
            load_deepspeed().comm.reduce_scatter_tensor(own, whole, group=self._group)
        total.add_(own.to(total.device), alpha=1 / self._context.world_size)

    def _padded(self, block: Tensor) -> Tensor:
        missing = -block.numel() % self._copies
        return torch.nn.functional.pad(block.flatten(), (0, missing)) if missing else block.flatten()
