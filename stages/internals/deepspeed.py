"""This module uses DeepSpeed's private API: its process groups, AutoTP, and where each ZeRO stage keeps its tensors.

DeepSpeed itself is imported on use, since it picks its accelerator as it is imported.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from conf.schema.optimizer import OptimizerConfig
from stages.internals.torch import divide_gradients

MOMENTS = ("exp_avg", "exp_avg_sq")
# The methods of DeepSpeed's backend. It passes `group` by name, and to the all-reduces in third place.
COLLECTIVES = (
    *("all_reduce", "all_reduce_coalesced", "broadcast", "reduce", "barrier", "all_to_all_single"),
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "reduce_scatter", "reduce_scatter_tensor"),
)


def attach() -> Any:
    """Return the module `deepspeed`, set up on torch's default process group."""
    import deepspeed

    # On a CPU it would otherwise spend minutes compiling a shared-memory all-reduce. Nothing else reads this table,
    # and the first read would fill it by running compilers and probing the processor for a second.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
    # It would make a second group of all ranks, with buffers of its own and without the worker group's deadline.
    deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
    return deepspeed


def intercept_collectives(call: Callable[..., Any]) -> None:
    """Route each of DeepSpeed's collectives through `call(collective, group, *args, **kwargs)` from now on."""
    from deepspeed.comm.comm import cdb

    def intercepted(collective: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return call(collective, args[2] if len(args) > 2 else kwargs.get("group"), *args, **kwargs)

    for name in COLLECTIVES:
        setattr(cdb, name, partial(intercepted, getattr(cdb, name)))


def tp_group() -> Any:
    from deepspeed.utils import groups

    return groups.get_tensor_model_parallel_group()


def apply_autotp(model: Any, plan: dict[str, str], tp_size: int) -> Callable[[], None]:
    """Split `model` by `plan`. Return a function that adds the hooks which sum unsplit parameters' gradients."""
    from deepspeed.module_inject.auto_tp import AutoTP
    from deepspeed.module_inject.autotp_config import AutoTPConfig
    from deepspeed.module_inject.layers import set_autotp_mode
    from deepspeed.module_inject.tp_plan_converter import TPPlanConverter
    from deepspeed.utils import groups

    groups._init_tp_mesh_device(tensor_model_parallel_size=tp_size)
    set_autotp_mode(training=True)
    splitter = AutoTP(
        module=model,
        all_reduce_linears=(),
        prefix="",
        state_dict=None,
        linear_layer_setting=(nn.Linear, nn.Embedding),
        orig_layer_impl=None,
        partition_config=AutoTPConfig(tp_size=tp_size, layer_specs=TPPlanConverter.convert(plan, model)),
        model_config=model.config,
        tp_grain_size=1,
        training_mode=True,
    )
    splitter.set_tensor_parallel_config(tp_size, tp_group())
    splitter.update_linear_policies()
    splitter._replace_module(model)
    model.ds_autotp_parsed = True  # deepspeed.initialize would split it again
    return partial(splitter.register_replicated_grad_hooks, model)


def initialize(network: Any, optimizer: Any, config: dict[str, Any], tp_size: int) -> Any:
    import deepspeed

    network.ds_autotp_parsed = tp_size > 1
    engine = deepspeed.initialize(model=network, optimizer=optimizer, config=config)[0]
    if tp_size > 1:
        engine.first_dataloader_check.remove()  # it would compare the ranks' meters
    if isinstance(optimizer, ClippedAdamW):
        optimizer.tp_group = tp_group() if tp_size > 1 else None
        engine.enable_backward_allreduce = dist.get_world_size() > tp_size  # one replica would only copy them twice
    return engine


class ClippedAdamW(torch.optim.AdamW):
    """`ClippedAdamW` clips, and skips a non-finite gradient, at stage 0. DeepSpeed reads its results by name."""

    max_norm, overflow, _global_grad_norm = 0.0, False, 0.0
    tp_group: Any = None
    other_norm: Callable[[], Tensor] | None = None

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        parameters = [parameter for parameter in self.param_groups[0]["params"] if parameter.grad is not None]
        counted = parameters
        if self.tp_group is not None and self.tp_group.rank():
            counted = [parameter for parameter in parameters if getattr(parameter, "tensor_model_parallel", False)]
        square = torch.stack([squared_norm(parameter.grad) for parameter in counted]).sum()
        if self.tp_group is not None:
            import deepspeed

            deepspeed.comm.all_reduce(square, group=self.tp_group)
        if self.other_norm:
            square += self.other_norm().square()
        self._global_grad_norm = math.sqrt(square.item())
        self.overflow = not math.isfinite(self._global_grad_norm)
        if not self.overflow:
            excess = (self._global_grad_norm + 1e-6) / self.max_norm if self.max_norm else 0.0
            divide_gradients(self, square.new_tensor(excess) if excess > 1 else None)
            super().step()


def squared_norm(grad: Tensor) -> Tensor:
    """Return the squared norm, summed by rows first. A CPU that adds one long vector in fp32 loses the third digit."""
    return torch.linalg.vector_norm(grad, dim=-1).square().sum()


def count_in_norm(engine: Any, other_norm: Callable[[], Tensor]) -> None:
    """Make each step clip, and skip, by the joint norm of the engine's gradients and `other_norm()`."""
    optimizer, stage = engine.optimizer, engine.zero_optimization_stage()

    def with_other(own: Tensor) -> Tensor:
        """Return the joint norm. A negative `own` stays, since it is ZeRO's mark for a norm that is not finite."""
        return torch.where(own < 0, own, torch.hypot(own, other_norm().to(own)))

    if stage == 0:
        adamw(engine).other_norm = other_norm
    elif stage < 3:
        norm = optimizer.scaled_global_norm
        optimizer.scaled_global_norm = lambda: with_other(norm())
    else:
        norms = optimizer._get_norm_groups
        optimizer._get_norm_groups = lambda: [with_other((found := norms())[0]), *found[1:]]


def gather_as_one(module: Any) -> None:
    """Have ZeRO-3 gather all of a module's parameters for each call of it, whichever of them the call uses."""
    module._z3_leaf = True
    # Their gradients are reduced once the input has its own, so it needs one.
    module.register_forward_pre_hook(
        lambda _, inputs: (inputs[0].requires_grad_(), *inputs[1:]) if torch.is_grad_enabled() else None
    )


@cache
def init_without_broadcast() -> Any:
    """Return a subclass of `zero.Init` that does not first broadcast each parameter from rank 0."""
    from deepspeed import zero

    class Init(zero.Init):
        def _zero_init_param(self, param: Any) -> None:
            self._convert_to_deepspeed_param(param)
            param.partition()

    return Init


def shard_of(parameter: Tensor) -> Tensor | None:
    """Return this rank's flat, padded range of a parameter, or None unless ZeRO-3 has sharded it."""
    return getattr(parameter, "ds_tensor", None)


def whole_size(parameter: Tensor) -> int:
    return getattr(parameter, "ds_numel", parameter.numel())


def release_gathered(engine: Any) -> None:
    """Drop the small parameters that ZeRO-3 keeps gathered. They must go before a shard changes or moves."""
    if engine.zero_optimization_partition_weights():
        engine.optimizer.empty_partition_cache()


@dataclass(frozen=True)
class Fragment:
    """A `Fragment` is the range of a weight's flattened block that this rank's optimizer steps."""

    start: int
    stop: int
    states: dict[str, Tensor]  # flat views: `master`, and each of MOMENTS


def adamw(engine: Any) -> Any:
    """Return torch's optimizer, from inside whatever ZeRO has wrapped around it."""
    return engine.basic_optimizer


def tune(engine: Any, settings: OptimizerConfig, lr: float) -> None:
    """Set the hyperparameters for the next step. A resume may change them, and a replay changes them back."""
    optimizer = adamw(engine)
    set_hyperparameters(optimizer, settings, lr)
    if isinstance(optimizer, ClippedAdamW):
        optimizer.max_norm = settings.clip_grad
    else:
        engine.optimizer.clip_grad = settings.clip_grad


def set_hyperparameters(optimizer: Any, settings: OptimizerConfig, lr: float) -> None:
    betas = (settings.betas[0], settings.betas[1])
    optimizer.param_groups[0].update(lr=lr, betas=betas, eps=settings.eps, weight_decay=settings.weight_decay)


def masters(engine: Any) -> list[Tensor]:
    """Return the fp32 tensors that AdamW steps."""
    if engine.zero_optimization_partition_weights():
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return list(adamw(engine).param_groups[0]["params"])


def create_moments(optimizer: Any, stepped: Iterable[Tensor]) -> None:
    """Allocate AdamW's state before the first step, so that a trainer's size is the same from the start."""
    for master in stepped:
        state = {name: torch.zeros_like(master) for name in MOMENTS}
        optimizer.state[master] = {"step": master.new_zeros(()), **state}


def fragment(engine: Any, parameter: Any, held_range: tuple[int, int]) -> Fragment | None:
    start, stop = held_range
    master, offset, stage = parameter, 0, engine.zero_optimization_stage()
    if stage == 3:
        group, offset, _ = engine.optimizer.grad_position[engine.optimizer.get_param_id(parameter)]
        master = engine.optimizer.fp32_partitioned_groups_flat[group]
    elif stage:
        if (mapping := parameter._hp_mapping) is None:
            return None
        master, offset = masters(engine)[0], mapping.hp_fragment_address.start
        start = mapping.lp_fragment_address.start
        stop = start + mapping.lp_fragment_address.numel
    states = {"master": master, **{name: adamw(engine).state[master][name] for name in MOMENTS}}
    views = {name: state.data.view(-1)[offset : offset + stop - start] for name, state in states.items()}
    return Fragment(start, stop, views) if stop > start else None


def gradients(engine: Any) -> Iterator[Tensor]:
    """Yield every tensor that holds gradients now, at any ZeRO stage."""
    optimizer = engine.optimizer
    yield from (parameter.grad for parameter in engine.module.parameters() if parameter.grad is not None)
    yield from getattr(optimizer, "grad_partitions_flat_buffers", {}).values()
    for name in ("averaged_gradients", "all_grad_tensors"):
        yield from (tensor for group in getattr(optimizer, name, {}).values() for tensor in group or ())


def working_space(engine: Any) -> Iterator[Tensor]:
    """Yield the buffers that ZeRO keeps between steps, whose contents do not matter then."""
    yield from getattr(engine.optimizer, "grad_partitions_flat_buffers", {}).values()
    for bucket in getattr(engine.optimizer, "ipg_buckets", {}).values():
        yield from [bucket.buffer] if isinstance(bucket.buffer, Tensor) else bucket.buffer or ()
