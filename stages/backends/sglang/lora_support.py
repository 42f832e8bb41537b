"""Which adapters SGLang can serve. The plan and the server's flags both ask here."""

from typing import Any

from conf.schema.optimizer import LoraConfig
from stages.engines.base import ModelSpec
from stages.model_files.folders import config_at_hand

# SGLang's layers, each with those of transformers that it stacks.
ATTENTION = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "o_proj": ("o_proj",)}
STACKS = ATTENTION | {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# SGLang guesses an adapter's shapes from `config.json`. For these families the tests show that it guesses right.
DENSE = ("llama", "mistral", "qwen2", "qwen3")
WITH_EXPERTS = ("qwen3_moe",)
CPU_MLP_MULTIPLE = 32  # on a CPU, SGLang pads each rank's part of an MLP to this
# Flags that serve other adapters, or that change the base under them.
FLAGS_IN_THE_WAY = (
    *("--enable-lora", "--lora-paths", "--lora-target-modules", "--max-lora-rank", "--max-loras-per-batch"),
    *("--quantization", "--speculative-algorithm", "--enable-dp-attention", "--model-impl"),
)


def adapter_obstacle(server: ModelSpec, trainer: ModelSpec, device: str) -> str | None:
    """Return why the server needs its trainer's adapters merged into the weights, or None."""
    ours, theirs = server.settings, trainer.settings
    if (ours.path, ours.revision) != (theirs.path, theirs.revision):
        return f"its path or revision is not that of '{trainer.name}', so it has another base"
    for flag in (argument.partition("=")[0] for argument in ours.sglang.args):
        if flag in FLAGS_IN_THE_WAY:
            return f"its sglang.args has {flag}"
    config = config_at_hand(ours) if ours.path else None
    if config is None:
        return "its config.json is not here yet. A run fetches it, and decides again"
    family = config.get("model_type")
    if family not in DENSE + WITH_EXPERTS:
        return f"SGLang is given adapters only for {', '.join(DENSE + WITH_EXPERTS)}, and this is a {family} model"
    known = {layer for stack in _stacks_of(config).values() for layer in stack}
    has_dense_layers = config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1
    if _kinds(theirs.lora) - known or (has_dense_layers and not theirs.lora.targets):
        return f"in a {family} model SGLang adapts only {', '.join(sorted(known))}. See lora.targets"
    if device == "cpu" and _is_padded_on_a_cpu(config, server.tp_size):
        return "on a CPU, SGLang pads its layers for this tensor_model_parallel_size, and adapters then do not fit"
    return None


def adapted_stacks(lora: LoraConfig, config: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    kinds = _kinds(lora)
    return {name: stack for name, stack in _stacks_of(config).items() if not kinds or kinds.intersection(stack)}


def _is_padded_on_a_cpu(config: dict[str, Any], tp_size: int) -> bool:
    mlp_width = 0 if config.get("model_type") in WITH_EXPERTS else config.get("intermediate_size", 0)
    heads = config.get("num_key_value_heads") or config.get("num_attention_heads", 0)
    return bool(heads % tp_size or mlp_width % (CPU_MLP_MULTIPLE * tp_size))


def _stacks_of(config: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """Return the layers that SGLang may adapt. With experts it gets no MLP names, which would adapt the experts."""
    return ATTENTION if config.get("model_type") in WITH_EXPERTS else STACKS


def _kinds(lora: LoraConfig) -> set[str]:
    return {target.rpartition(".")[2] for target in lora.targets}
