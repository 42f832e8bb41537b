"""What Rota asks of DeepSpeed, and where each ZeRO stage keeps its tensors. Its internals are used here alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stages.distributed.process_group import load_deepspeed
from stages.distributed.weights import Weight
from stages.engines.base import ModelSpec, RankContext

MOMENTS = ("exp_avg", "exp_avg_sq")


def _config(spec: ModelSpec, rank_context: RankContext, trainable: int = 0) -> dict[str, Any]:
    stage, optimizer = spec.zero_stage, spec.settings.optimizer
    bucket = max(1024, int(rank_context.config.runtime.bucket_mb * 2**20) // 4096 * 1024)
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": max(1024, min(bucket, trainable)),
        "allgather_bucket_size": bucket,
        "overlap_comm": stage == 3 and rank_context.device == "cuda",
        "sub_group_size": bucket,
        "stage3_max_reuse_distance": 0,  # a gathered layer goes as soon as it has run
        "stage3_prefetch_bucket_size": bucket if rank_context.device == "cuda" else 0,
    }
    if optimizer.offload and trainable:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": rank_context.device == "cuda"}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": optimizer.clip_grad if stage else 0.0,
        "bf16": {"enabled": spec.dtype == "bf16", "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32" if stage >= 2 else spec.dtype},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        "tensor_parallel": {"autotp_size": spec.tp_size if spec.tp_size > 1 else 0},
        "log_level": "ERROR",
    }


def shard_parameter(parameter: nn.Parameter, spec: ModelSpec, rank_context: RankContext) -> None:
    holder = nn.ParameterList([parameter])
    load_deepspeed().zero.Init(module=holder, config_dict_or_path=_config(spec, rank_context), dtype=parameter.dtype)


def wrap(network: nn.Module, spec: ModelSpec, rank_context: RankContext) -> Any:
    """DeepSpeed's engine around a trainer's network, or around a frozen one that ZeRO-3 shards."""
    settings, optimizer = spec.settings.optimizer, None
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if parameters:
        optimizer = (torch.optim.AdamW if spec.zero_stage else ClippedAdamW)(
            parameters,
            betas=(settings.betas[0], settings.betas[1]),
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )
    trainable = sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in parameters)
    network.ds_autotp_parsed = spec.tp_size > 1  # type: ignore[assignment]
    engine = load_deepspeed().initialize(
        model=network, optimizer=optimizer, config=_config(spec, rank_context, trainable)
    )[0]
    if spec.tp_size > 1:
        engine.first_dataloader_check.remove()  # it would compare the ranks' meters
    if isinstance(optimizer, ClippedAdamW):
        optimizer.max_norm = settings.clip_grad
        optimizer.tp_group = engine.mpu.get_tensor_model_parallel_group() if spec.tp_size > 1 else None
        engine.enable_backward_allreduce = (
            rank_context.world_size > spec.tp_size
        )  # alone, it would only copy them twice
    return engine


def release_gathered(engine: Any) -> None:
    """ZeRO-3 keeps small parameters gathered between passes. They must go before a shard is changed or moved."""
    if engine.zero_optimization_partition_weights():
        engine.optimizer.empty_partition_cache()


class ClippedAdamW(torch.optim.AdamW):
    """For stage 0, where DeepSpeed would apply a gradient that is not finite. It reads the two results by name."""

    max_norm, overflow, _global_grad_norm = 0.0, False, 0.0
    tp_group: Any = None

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        parameters = [parameter for parameter in self.param_groups[0]["params"] if parameter.grad is not None]
        counted = parameters
        if self.tp_group is not None and self.tp_group.rank():
            counted = [parameter for parameter in parameters if getattr(parameter, "tensor_model_parallel", False)]
        square = torch.stack([_square(parameter.grad) for parameter in counted]).sum()
        if self.tp_group is not None:
            load_deepspeed().comm.all_reduce(square, group=self.tp_group)
        self._global_grad_norm = math.sqrt(square.item())
        self.overflow = not math.isfinite(self._global_grad_norm)
        if not self.overflow:
            excess = (self._global_grad_norm + 1e-6) / self.max_norm if self.max_norm else 0.0
            self.grad_scale = square.new_tensor(excess) if excess > 1 else None  # the fused kernel divides by it
            super().step()


def _square(grad: Tensor) -> Tensor:
    """By rows first: a CPU adds one long vector up in fp32, and loses the third digit."""
    return torch.linalg.vector_norm(grad, dim=-1).square().sum()


@dataclass(frozen=True)
class Fragment:
    """The range of a weight's flattened block that this rank's optimizer steps."""

    start: int
    stop: int
    states: dict[str, Tensor]  # flat views: `master`, and each of MOMENTS


def masters(engine: Any) -> list[Tensor]:
    """The fp32 tensors that AdamW steps."""
    if engine.zero_optimization_partition_weights():
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return list(engine.basic_optimizer.param_groups[0]["params"])


def create_moments(engine: Any) -> None:
    """Now and not at the first step, so that a trainer's size is the same from the start."""
    for master in masters(engine):
        state = {name: torch.zeros_like(master) for name in MOMENTS}
        engine.basic_optimizer.state[master] = {"step": master.new_zeros(()), **state}


def fragment(engine: Any, weight: Weight) -> Fragment | None:
    parameter, stage = weight.parameter, engine.zero_optimization_stage()
    start, stop = weight.held_range
    master, offset = parameter, 0
    if stage == 3:
        group, offset, _ = engine.optimizer.grad_position[engine.optimizer.get_param_id(parameter)]
        master = engine.optimizer.fp32_partitioned_groups_flat[group]
    elif stage:
        if (mapping := parameter._hp_mapping) is None:
            return None
        master, offset = masters(engine)[0], mapping.hp_fragment_address.start
        start = mapping.lp_fragment_address.start
        stop = start + mapping.lp_fragment_address.numel
    states = {"master": master, **{name: engine.basic_optimizer.state[master][name] for name in MOMENTS}}
    views = {name: state.data.view(-1)[offset : offset + stop - start] for name, state in states.items()}
    return Fragment(start, stop, views) if stop > start else None


def gradients(engine: Any) -> Iterator[Tensor]:
    """Every tensor that holds gradients now, whatever the stage."""
    optimizer = engine.optimizer
    yield from (parameter.grad for parameter in engine.module.parameters() if parameter.grad is not None)
    yield from getattr(optimizer, "grad_partitions_flat_buffers", {}).values()
    for name in ("averaged_gradients", "all_grad_tensors"):
        yield from (tensor for group in getattr(optimizer, name, {}).values() for tensor in group or ())


def working_space(engine: Any) -> Iterator[Tensor]:
    """The buffers that ZeRO keeps between steps, whose contents do not matter then."""
    yield from getattr(engine.optimizer, "grad_partitions_flat_buffers", {}).values()
    for bucket in getattr(engine.optimizer, "ipg_buckets", {}).values():
        yield from [bucket.buffer] if isinstance(bucket.buffer, Tensor) else bucket.buffer or ()
