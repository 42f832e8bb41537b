"""This module adds LoRA adapters to a model, through peft."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from conf.errors import Refusal, suggest
from stages.engines.base import ModelSpec
from stages.models.architectures import body_of, other_modalities
from stages.models.capabilities import expert_modules

# Mamba's kernels read these layers' weights and never call them, so peft refuses them.
MAMBA_FAMILIES, MAMBA_LAYERS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), ("out_proj",)
# What checkpoints call the layers of one expert. transformers fuses those of all experts into one tensor.
EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")


def add_adapters(model: Any, spec: ModelSpec, untrained: Collection[str]) -> Any:
    """Add the adapters, leave only them and a scalar head trainable, and return peft's configuration."""
    import peft

    lora, layers = spec.settings.lora, adaptable_layers(model, untrained)
    kinds = {name.rpartition(".")[2] for name in layers}
    out_of_reach = _layers_out_of_reach(model)
    for target in lora.targets:
        if missed := [what for name, what in out_of_reach.items() if _matches(name, target)]:
            others = {".".join(name.split(".")[-2:]) for name in layers if _matches(name, target)}
            advice = f"For the other layers of that name, write {' or '.join(sorted(others))}." if others else ""
            raise Refusal(
                f"models.{spec.name}.lora.targets: '{target}' names {missed[0]}, which LoRA cannot train here. "
                f"Leave it out, or train all weights with lora.rank=0. {advice}".strip()
            )
        if not any(_matches(name, target) for name in layers):
            raise Refusal(
                f"models.{spec.name}.lora.targets: there is no linear layer '{target}'. {suggest(target, kinds)}"
            )
    targets = list(lora.targets) or sorted(kinds)
    chosen = [name for name in layers if any(_matches(name, target) for target in targets)]
    if spec.trains_vision and other_modalities(model).isdisjoint(f"{name}.weight" for name in chosen):
        in_tower = {name.split(".")[-2] for name in other_modalities(model) if name.removesuffix(".weight") in layers}
        raise Refusal(
            f"models.{spec.name}.train_vision would do nothing: lora.targets names no layer of the vision tower. "
            f"Add some of {', '.join(sorted(in_tower))}."
        )
    # By a short name, peft would also take a vision tower's layers, or all the experts at once.
    everything = [name for name, _ in model.named_modules() if any(_matches(name, target) for target in targets)]
    has_experts = any(parameter.dim() == 3 for parameter in model.parameters())
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=chosen if has_experts or everything != chosen else targets,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    try:
        peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    except ValueError as error:
        raise Refusal(f"models.{spec.name}.lora: peft cannot adapt this model: {error}") from error
    if spec.head != "lm":
        model.score.requires_grad_(True)
    return config


def adaptable_layers(model: Any, untrained: Collection[str]) -> dict[str, Any]:
    body = {id(module) for module in body_of(model).modules()}
    linear = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    layers = {name: layer for name, layer in linear.items() if id(layer) in body and f"{name}.weight" not in untrained}
    # A router may be a subclass that returns more than its product.
    layers = {name: layer for name, layer in layers.items() if "Router" not in type(layer).__name__}
    if model.config.model_type in MAMBA_FAMILIES:
        layers = {name: layer for name, layer in layers.items() if not name.endswith(MAMBA_LAYERS)}
    return layers


def _layers_out_of_reach(model: Any) -> dict[str, str]:
    """Return the layers that a checkpoint shows as linear ones and that get no adapters, each with what it is."""
    layers = {
        f"{module}.{place}{layer}": "a layer of the routed experts"
        for module in expert_modules(model)
        for layer in EXPERT_LAYERS
        for place in ("", "0.")
    }
    if model.config.model_type in MAMBA_FAMILIES:
        layers |= {name: "a layer of Mamba" for name, _ in model.named_modules() if name.endswith(MAMBA_LAYERS)}
    return layers


def _matches(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def write_adapter_config(config: Any, spec: ModelSpec, folder: Path) -> None:
    base = Path(str(spec.settings.path)).expanduser()
    replace(
        config,
        base_model_name_or_path=str(base.resolve()) if base.is_dir() else spec.settings.path,
        task_type="CAUSAL_LM" if spec.head == "lm" else "SEQ_CLS",
        modules_to_save=None if spec.head == "lm" else ["score"],
        inference_mode=True,
        revision=spec.settings.revision,
    ).save_pretrained(folder)
