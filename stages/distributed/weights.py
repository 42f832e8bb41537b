"""A model's parameters under transformers' names, as whole tensors, however they are sharded or adapted."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stages.distributed.process_group import load_deepspeed
from stages.engines.base import Bucket, RankContext


@dataclass(frozen=True, eq=False)
class Weight:
    """One parameter. Tensor parallelism leaves a rank a block of it; ZeRO-3 leaves it a flat range of that."""

    parameter: Any
    shape: tuple[int, ...]  # of the whole tensor
    rank_context: RankContext
    tp_dim: int | None = None
    tp_size: int = 1

    @property
    def tp_rank(self) -> int:
        return self.rank_context.rank % self.tp_size

    @property
    def held(self) -> Tensor:
        """What this rank keeps in memory."""
        tensor: Tensor = getattr(self.parameter, "ds_tensor", self.parameter).data
        return tensor

    @property
    def held_range(self) -> tuple[int, int]:
        """Where `held` lies in the flattened block. ZeRO-3 pads it beyond that."""
        size = self.held.numel()
        if not hasattr(self.parameter, "ds_tensor"):
            return 0, size
        total = self.parameter.ds_numel
        return min(self.rank_context.rank * size, total), min((self.rank_context.rank + 1) * size, total)

    def block_of(self, whole: Tensor) -> Tensor:
        return whole if self.tp_dim is None else whole.chunk(self.tp_size, self.tp_dim)[self.tp_rank]

    def assign(self, whole: Tensor) -> None:
        if hasattr(self.parameter, "ds_tensor"):
            start, stop = self.held_range
            self.held[: stop - start].copy_(whole.reshape(-1)[start:stop])
        else:
            self.held.copy_(self.block_of(whole))

    def whole(self) -> Tensor:
        """A collective where it is sharded, and the live tensor where it is not."""
        if self.tp_dim is not None:
            deepspeed = load_deepspeed()
            blocks = [torch.empty_like(self.held) for _ in range(self.tp_size)]
            deepspeed.comm.all_gather(blocks, self.held, group=deepspeed.utils.groups.get_tensor_model_parallel_group())
            return torch.cat(blocks, self.tp_dim)
        if hasattr(self.parameter, "ds_tensor"):
            flat = self.held.new_empty(self.held.numel() * self.rank_context.world_size)
            load_deepspeed().comm.all_gather_into_tensor(flat, self.held)
            return flat[: self.parameter.ds_numel].view(self.shape)
        return self.held


class Weights(dict[str, Weight]):
    """A tied weight is here once, under its first name. An adapter's are `MODULE.lora_A.weight` and `lora_B`."""

    def __init__(self, model: nn.Module, rank_context: RankContext, tp_dims: dict[str, int], tp_size: int) -> None:
        for name, parameter in model.named_parameters():
            shape = list(parameter.shape)
            if name in tp_dims:
                shape[tp_dims[name]] *= tp_size
            self[plain_name(name)] = Weight(parameter, tuple(shape), rank_context, tp_dims.get(name), tp_size)

    def trainable(self) -> dict[str, Weight]:
        return {name: weight for name, weight in self.items() if weight.parameter.requires_grad}

    def merged(self, lora_scale: float, transposed: bool) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.items():
            if ".lora_" in name:
                continue
            down, up = (self.get(name.removesuffix("weight") + f"lora_{side}.weight") for side in "AB")
            whole = weight.whole()
            yield name, _merge(whole, down.whole(), up.whole(), lora_scale, transposed) if down and up else whole

    def receive(self, buckets: Iterable[Bucket]) -> None:
        """Drains `buckets` whatever they hold, so that a sender is never left waiting."""
        missing, faults = set(self), []
        for bucket in buckets:
            for name, tensor in bucket:
                missing.discard(name)
                if name not in self:
                    faults.append(f"'{name}' is unknown")
                elif tuple(tensor.shape) != self[name].shape:
                    faults.append(f"'{name}' is {tuple(tensor.shape)}, not {self[name].shape}")
                else:
                    self[name].assign(tensor)
        if faults := faults + [f"'{name}' is missing" for name in sorted(missing)]:
            raise ValueError(f"the weights are not this model's ({len(faults)} faults): {'; '.join(faults[:4])}")


def plain_name(name: str) -> str:
    """Without the levels that peft's layers add."""
    return name.replace(".base_layer.", ".").replace(".default.", ".")


def _merge(weight: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool) -> Tensor:
    """A weight with its adapter added in. GPT-2's layers keep theirs `transposed`."""
    left, right = (down.T, up.T) if transposed else (up, down)
    return torch.addmm(weight.float(), left.float(), right.float(), alpha=scale).to(weight.dtype)
