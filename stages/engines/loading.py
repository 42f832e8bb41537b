"""Loads a model one tensor at a time, each straight into this rank's shard."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from conf.errors import Refusal
from stages.engines.attention import ATTENTION, is_packable
from stages.engines.base import ModelSpec, Site
from stages.engines.checks import check_model, no_head
from stages.engines.lora import add_adapters
from stages.engines.network import Network
from stages.engines.offload import release_memory
from stages.engines.tensor_files import StoredModel
from stages.engines.tensor_parallel import split_layers
from stages.engines.weights import Weight, Weights, plain_name
from stages.engines.zero import shard_parameter
from stages.model_files import model_folder
from stages.seeds import derive_seed

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def load_network(spec: ModelSpec, site: Site) -> Network:
    path = str(spec.settings.path)
    folder = model_folder(path)
    check_model(spec)
    model = _skeleton(folder, spec, site.config.runtime.fast_paths)
    model.requires_grad_(spec.kind == "trainer")
    lora = add_adapters(model, spec) if spec.kind == "trainer" and spec.settings.lora.rank else None
    splitter, tp_dims = split_layers(model, spec) if spec.tp_size > 1 else (None, {})
    weights = Weights(model, site, tp_dims, spec.tp_size)
    renamed = _fill(model, weights, folder, spec, site)
    if splitter:
        splitter.register_replicated_grad_hooks(model)
    return Network(model, weights, renamed, lora, spec, site)


def _skeleton(folder: Path, spec: ModelSpec, fast_paths: bool) -> Any:
    """The model with its buffers, and with parameters that have no data."""

    def without_data(_module: nn.Module, _name: str, parameter: Tensor | None) -> Any:
        return None if parameter is None or parameter.is_meta else nn.Parameter(parameter.to("meta"))

    try:
        config = transformers.AutoConfig.from_pretrained(folder)
        if spec.head != "lm" and not _reads_classes(spec):
            config.num_labels, config.problem_type = 1, None
        auto = (
            transformers.AutoModelForCausalLM if spec.head == "lm" else transformers.AutoModelForSequenceClassification
        )
        attention = ATTENTION if fast_paths and is_packable(config) else None
        with register_module_parameter_registration_hook(without_data):
            model = auto.from_config(config, dtype=DTYPES[spec.dtype], attn_implementation=attention)
    except ValueError as error:
        cause = str(error).strip().splitlines()[0]
        raise Refusal(f"models.{spec.name}: '{spec.settings.path}' cannot have a {spec.head} head: {cause}") from error
    if spec.head != "lm" and not _reads_classes(spec) and not hasattr(model, "score"):
        raise Refusal(
            f"models.{spec.name}: a {config.model_type} model can give rewards, but cannot be trained or be a critic. "
            "Name a causal language model."
        )
    return model.eval()  # for good: dropout would make one policy's ratio to itself differ from 1


def _reads_classes(spec: ModelSpec) -> bool:
    """Whether the stored head is used as it is. Any other scalar head has one output, and may be new."""
    return spec.kind == "frozen" and spec.head == "score" and not spec.source


def _fill(model: Any, weights: Weights, folder: Path, spec: ModelSpec, site: Site) -> dict[str, str]:
    """Gives the stored names of the tensors that transformers knows by others."""
    stored, prefix = StoredModel(folder), model.base_model_prefix
    aliases = defaultdict(list)
    renamed = _stored_names(model, stored)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[id(parameter)].append(renamed.get(plain_name(name), plain_name(name)))
    body = [name for name in weights if name.startswith(f"{prefix}.") and ".lora_" not in name]
    if any(stored.find(aliases[id(weights[name].parameter)], prefix) is None for name in body):
        stored.add(_converted(folder, spec, prefix))

    def value_of(name: str, weight: Weight) -> Tensor:
        key = stored.find(aliases[id(weight.parameter)], prefix)
        if key and stored.shapes[key] == weight.shape:
            return stored.read(key)
        if _reads_classes(spec) and name not in body:
            raise no_head(spec, name)
        if ".lora_" in name or (name.startswith("score.") and spec.head != "lm"):
            return _new_tensor(name, weight.shape, derive_seed(site.config.runtime.seed, str(spec.settings.path), name))
        found = f"is {stored.shapes[key]}, not {weight.shape}" if key else "is missing"
        raise Refusal(f"models.{spec.name}: in '{spec.settings.path}' the tensor '{name}' {found}. Name a whole model.")

    for name, weight in weights.items():
        parameter, value = weight.parameter, weight.block_of(value_of(name, weight))
        data = torch.empty(parameter.shape, dtype=DTYPES[spec.dtype], device=site.device)
        if site.rank == 0 or not spec.lockstep:  # ZeRO-3 sends rank 0's to the others
            data.copy_(value)
        filled = nn.Parameter(data, parameter.requires_grad)
        vars(filled).update(vars(parameter))
        torch.utils.swap_tensors(parameter, filled)  # in place, so tied weights stay tied
        if spec.lockstep:
            del data, filled
            shard_parameter(parameter, spec, site)
            release_memory("cpu")  # or the whole tensors stay resident as holes between the shards
    for name, buffer in model.named_buffers():
        if (key := stored.find([name], prefix)) and name in model.state_dict():
            buffer.copy_(stored.read(key))
        buffer.data = buffer.to(site.device)
    return {name: key for name, key in renamed.items() if name in weights}


def _stored_names(model: Any, stored: StoredModel) -> dict[str, str]:
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    return {name: key for key in stored.shapes if (name := rename_source_key(key, renamings, [])[0]) != key}


def _converted(folder: Path, spec: ModelSpec, prefix: str) -> dict[str, Tensor]:
    """A body whose stored layout only transformers can convert, such as a mixture of experts. It is held whole."""
    body, report = transformers.AutoModel.from_pretrained(folder, dtype=DTYPES[spec.dtype], output_loading_info=True)
    return {
        f"{prefix}.{name}": tensor for name, tensor in body.state_dict().items() if name not in report["missing_keys"]
    }


def _new_tensor(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    generator, tensor = torch.Generator().manual_seed(seed), torch.zeros(shape)
    if ".lora_A." in name:
        return tensor.uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
    # A small head, so that the first values are near 0 even where hidden states are large.
    return tensor.normal_(std=1 / (shape[1] + 1), generator=generator) if name == "score.weight" else tensor
