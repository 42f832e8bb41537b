"""Refuses settings that a model's layers cannot honour. It needs no weights."""

from typing import Any

from conf.errors import Refusal
from stages.engines.base import ModelSpec
from stages.models.architectures import decoder_of
from stages.models.balancing import balancing_coefficient
from stages.models.capabilities import (
    dense_mlps,
    expert_modules,
    experts_per_token,
    gives_router_logits,
    packing_obstacle,
)


def check_requirements(model: Any, spec: ModelSpec) -> None:
    faults = {
        "sequence_parallel_size": spec.sp_size > 1 and _sequence_fault(model, spec.sp_size),
        "expert_model_parallel_size": spec.ep_size > 1 and _experts_fault(model, spec.ep_size),
        "mlp_tile_tokens": spec.on_torch and spec.settings.mlp_tile_tokens and _tiling_fault(model),
        "router_loss_coef": balancing_coefficient(model, spec) and _balancing_fault(model),
    }
    for key, fault in faults.items():
        if fault:
            raise Refusal(f"models.{spec.name}.{key} does not suit '{spec.settings.path}': {fault}.")


def _sequence_fault(model: Any, size: int) -> str | None:
    if obstacle := packing_obstacle(model):
        return f"it needs packed rows, and {obstacle}"
    heads = model.config.get_text_config().num_attention_heads
    return f"{size} does not divide its {heads} attention heads" if heads % size else None


def _experts_fault(model: Any, size: int) -> str | None:
    modules = expert_modules(model).values()
    if not modules:
        return "it has no experts that transformers keeps in one tensor a layer. zero_stage=3 shards any model"
    for experts in modules:
        if experts.num_experts % size:
            return f"{size} does not divide its {experts.num_experts} experts"
        if any(len(parameter) != experts.num_experts for parameter in experts.parameters()):
            return "its experts share some of their weights"
    return None


def _tiling_fault(model: Any) -> str | None:
    decoder = decoder_of(model)
    return (
        None if dense_mlps(decoder) or expert_modules(decoder) else "its layers have no MLP that is a module of its own"
    )


def _balancing_fault(model: Any) -> str | None:
    can_balance = experts_per_token(model) and gives_router_logits(model)
    return None if can_balance else "it has no routers whose logits transformers gives. Set it to 0"
