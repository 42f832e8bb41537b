"""Low-rank adapters, through peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from conf.errors import Refusal, suggest
from stages.engines.base import ModelSpec


def add_adapters(model: Any, spec: ModelSpec) -> Any:
    """Leaves only the adapters and a scalar head trainable. Gives peft's configuration."""
    import peft

    lora, prefix = spec.settings.lora, model.base_model_prefix
    layers = {
        name: layer
        for name, layer in model.base_model.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear | Conv1D)
    }
    kinds = {name.rpartition(".")[2] for name in layers}
    for target in lora.targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise Refusal(
                f"models.{spec.name}.lora.targets: there is no linear layer '{target}'. {suggest(target, kinds)}"
            )
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=list(lora.targets) or sorted(kinds),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    if spec.head != "lm":
        model.score.requires_grad_(True)
    return config


def write_adapter_config(config: Any, spec: ModelSpec, folder: Path) -> None:
    base = Path(str(spec.settings.path)).expanduser()
    replace(
        config,
        base_model_name_or_path=str(base.resolve()) if base.is_dir() else spec.settings.path,
        task_type="CAUSAL_LM" if spec.head == "lm" else "SEQ_CLS",
        modules_to_save=None if spec.head == "lm" else ["score"],
        inference_mode=True,
    ).save_pretrained(folder)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    from peft.tuners.lora import LoraLayer

    layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
