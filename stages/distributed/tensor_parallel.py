"""Tensor parallelism by DeepSpeed's AutoTP. Attention and MLP layers are split; embeddings and heads are not."""

from typing import Any

from torch import nn

from conf.errors import Refusal
from stages.distributed.process_group import load_deepspeed
from stages.engines.base import ModelSpec

STYLES = {"colwise", "rowwise", "replicated_with_grad_allreduce"}


def split_plan(model: Any, spec: ModelSpec) -> dict[str, str]:
    """How transformers would split each layer."""
    plan = {key: style for key, style in (model.config.base_model_tp_plan or {}).items() if "embed" not in key}
    if not plan or not set(plan.values()) <= STYLES:
        raise Refusal(
            f"models.{spec.name}: a {model.config.model_type} model cannot be split by tensor parallelism. "
            "Set tensor_model_parallel_size=1, and zero_stage=3 to shard it."
        )
    return plan


def split_layers(model: Any, spec: ModelSpec) -> tuple[Any, dict[str, int]]:
    """Splits a model that has no data yet. Gives the splitter, and the dimension of each parameter that it split."""
    deepspeed = load_deepspeed()
    from deepspeed.module_inject.auto_tp import AutoTP
    from deepspeed.module_inject.autotp_config import AutoTPConfig
    from deepspeed.module_inject.layers import set_autotp_mode
    from deepspeed.module_inject.tp_plan_converter import TPPlanConverter

    plan = split_plan(model, spec)
    groups = deepspeed.utils.groups
    groups._init_tp_mesh_device(tensor_model_parallel_size=spec.tp_size)
    set_autotp_mode(training=True)
    splitter = AutoTP(
        module=model,
        all_reduce_linears=(),
        prefix="",
        state_dict=None,
        linear_layer_setting=(nn.Linear, nn.Embedding),
        orig_layer_impl=None,
        partition_config=AutoTPConfig(tp_size=spec.tp_size, layer_specs=TPPlanConverter.convert(plan, model)),
        model_config=model.config,
        tp_grain_size=1,
        training_mode=True,
    )
    splitter.set_tensor_parallel_config(spec.tp_size, groups.get_tensor_model_parallel_group())
    splitter.update_linear_policies()
    before = {name: parameter.shape for name, parameter in model.named_parameters()}
    splitter._replace_module(model)
    model.ds_autotp_parsed = True  # deepspeed.initialize would split it again
    return splitter, {
        name: dim
        for name, parameter in model.named_parameters()
        for dim, size in enumerate(parameter.shape)
        if size != before[name][dim]
    }
