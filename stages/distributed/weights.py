"""A model's parameters under transformers' names, as whole tensors, however they are sharded or adapted."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from stages.distributed.process_group import load_deepspeed
from stages.engines.base import Bucket, RankContext, StaleWeights
from stages.internals.deepspeed import shard_of, tp_group, whole_size
from stages.internals.peft import plain_name


class HasWhole(Protocol):
    def whole(self) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Weight:
    """One parameter. Tensor parallelism leaves a rank a block of it; ZeRO-3 leaves it a flat range of that."""

    parameter: Tensor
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
        shard = shard_of(self.parameter)
        return (self.parameter if shard is None else shard).data

    @property
    def held_range(self) -> tuple[int, int]:
        """Where `held` lies in the flattened block. ZeRO-3 pads it beyond that."""
        size = self.held.numel()
        if shard_of(self.parameter) is None:
            return 0, size
        total = whole_size(self.parameter)
        return min(self.rank_context.rank * size, total), min((self.rank_context.rank + 1) * size, total)

    def block_of(self, whole: Tensor) -> Tensor:
        return whole if self.tp_dim is None else whole.chunk(self.tp_size, self.tp_dim)[self.tp_rank]

    def assign(self, whole: Tensor) -> None:
        if shard_of(self.parameter) is not None:
            start, stop = self.held_range
            self.held[: stop - start].copy_(whole.reshape(-1)[start:stop])
        else:
            self.held.copy_(self.block_of(whole))

    def whole(self) -> Tensor:
        """A collective where it is sharded, and the live tensor where it is not."""
        if self.tp_dim is not None:
            blocks = [torch.empty_like(self.held) for _ in range(self.tp_size)]
            load_deepspeed().comm.all_gather(blocks, self.held, group=tp_group())
            return torch.cat(blocks, self.tp_dim)
        if shard_of(self.parameter) is not None:
            flat = self.held.new_empty(self.held.numel() * self.rank_context.world_size)
            load_deepspeed().comm.all_gather_into_tensor(flat, self.held)
            return flat[: whole_size(self.parameter)].view(self.shape)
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

    def receive(self, buckets: Iterable[Bucket]) -> None:
        for name, tensor in checked(buckets, {name: weight.shape for name, weight in self.items()}):
            self[name].assign(tensor)


def merged(weights: Mapping[str, HasWhole], lora: Any, with_adapters: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Each weight with its adapter added in. `lora` is peft's configuration, or None."""
    scale = lora.lora_alpha / lora.r if lora and with_adapters else 0.0
    for name, weight in weights.items():
        if ".lora_" in name:
            continue
        down, up = (weights.get(name.removesuffix("weight") + f"lora_{side}.weight") for side in "AB")
        whole = weight.whole()
        yield name, _merge(whole, down.whole(), up.whole(), scale, lora.fan_in_fan_out) if down and up else whole


def checked(buckets: Iterable[Bucket], shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of `shapes`, once. A fault raises only after `buckets` is drained, since peers wait on it."""
    pending, faults = dict(shapes), []
    for name, tensor in chain.from_iterable(buckets):
        expected = pending.pop(name, None)
        if expected is None:
            faults.append(f"'{name}' is unknown, or came twice")
        elif expected != tensor.shape:
            faults.append(f"'{name}' has shape {list(tensor.shape)}, not {list(expected)}")
        if not faults:
            yield name, tensor
    if faults := faults + [f"'{name}' is missing" for name in pending]:
        raise StaleWeights(f"the weights are not this model's ({len(faults)} faults): {'; '.join(faults[:4])}")


def _merge(weight: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool) -> Tensor:
    """GPT-2's layers keep their weights `transposed`."""
    left, right = (down.T, up.T) if transposed else (up, down)
    return torch.addmm(weight.float(), left.float(), right.float(), alpha=scale).to(weight.dtype)
