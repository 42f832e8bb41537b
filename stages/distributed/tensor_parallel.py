"""Tensor parallelism by DeepSpeed's AutoTP. Attention and MLP layers are split; embeddings and heads are not."""

from collections.abc import Callable
from typing import Any

from conf.errors import Refusal
from stages.distributed.process_group import load_deepspeed
from stages.engines.base import ModelSpec
from stages.internals.deepspeed import apply_autotp

STYLES = {"colwise", "rowwise", "replicated_with_grad_allreduce"}


def split_plan(model: Any, spec: ModelSpec) -> dict[str, str]:
    """Return transformers' tensor-parallel plan. Attention and MLPs are split, and embeddings and heads are not."""
    plan = {key: style for key, style in (model.config.base_model_tp_plan or {}).items() if "embed" not in key}
    if not plan or not set(plan.values()) <= STYLES:
        raise Refusal(
            f"models.{spec.name}: a {model.config.model_type} model cannot be split by tensor parallelism. "
            "Set tensor_model_parallel_size=1, and zero_stage=3 to shard it."
        )
    return plan


def split_layers(model: Any, spec: ModelSpec) -> tuple[Callable[[], None], dict[str, int]]:
    """Split a model with no weights yet, by AutoTP. Return what to call once it has them, and the split dimensions."""
    load_deepspeed()
    before = {name: parameter.shape for name, parameter in model.named_parameters()}
    add_gradient_hooks = apply_autotp(model, split_plan(model, spec), spec.tp_size)
    return add_gradient_hooks, {
        name: dim
        for name, parameter in model.named_parameters()
        for dim, size in enumerate(parameter.shape)
        if size != before[name][dim]
    }
