"""Merges a stored LoRA adapter into its stored base model, a tensor at a time."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from conf.errors import Refusal
from stages.engines.tensor_files import StoredModel, in_buckets, write_model
from stages.engines.weights import merge
from stages.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json

FILE_MB = 1024


def write_merged(adapter: Path, base: Path, folder: Path) -> None:
    config, stored = read_json(adapter / ADAPTER_CONFIG), StoredModel(base)
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    changes = {
        key.removeprefix("base_model.model."): value for key, value in load_file(adapter / ADAPTER_WEIGHTS).items()
    }
    # Each change by the stored name that it applies to. A whole tensor, such as a new head, may have none.
    names = {name.replace(".lora_A.", ".") for name in changes if ".lora_B." not in name}
    changed = {stored.find([name], name.partition(".")[0]) or name: name for name in names}

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for key in sorted({*stored.shapes, *changed}):
            if key not in changed:
                yield key, stored.read(key)
            elif changed[key] in changes:
                yield key, changes[changed[key]]
            elif key in stored.shapes:
                down, up = (changes[changed[key].removesuffix("weight") + f"lora_{side}.weight"] for side in "AB")
                weight = stored.read(key)
                weight = weight.to(torch.promote_types(weight.dtype, up.dtype))  # bf16 would round the change away
                yield key, merge(weight, down, up, scale, bool(config.get("fan_in_fan_out")))
            else:
                raise Refusal(f"The adapter '{adapter}' changes '{key}', which its base model '{base}' does not have.")

    write_model(in_buckets(tensors(), FILE_MB), folder)
