"""This module turns a model's `path` into a local folder with whole, plain weights."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.catalog import shipped_configs
from conf.errors import Refusal
from conf.schema import ModelConfig
from stages.model_files import hub, metadata
from stages.model_files.built import built, stamps, with_torch
from stages.model_files.metadata import ADAPTER_CONFIG, has_weights, read_json, side_files, text_config
from stages.model_files.random_models import RANDOM_PREFIX, random_model, random_shape

Model = str | ModelConfig  # a path, or the settings that also give its revision
DEQUANTISED = ("fp8", "mxfp8", "mxfp4", "compressed-tensors", "bitsandbytes")


def model_folder(model: Model, weights: bool = True) -> Path:
    """Return the folder for a hub name, a folder or `random:NAME`. Without `weights`, fetch only small files.

    An adapter stands for its base model with the adapter merged in, and a quantised model for its dequantised weights.
    """
    settings = _settings(model)
    if str(settings.path).startswith(RANDOM_PREFIX):
        return random_model(str(settings.path))
    folder = stored_folder(settings, weights)
    if (folder / ADAPTER_CONFIG).is_file():
        return _merged(folder, settings, weights)
    if not (folder / "config.json").is_file():
        if any((folder / "export" / name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
            raise Refusal(f"'{settings.path}' is a run directory. Its model is '{folder / 'export'}'.")
        raise Refusal(f"'{settings.path}' has no config.json, so it is not a model in Hugging Face's format.")
    return _dequantised(folder, settings, weights)


def stored_folder(settings: ModelConfig, weights: bool = False) -> Path:
    """Return the folder of the files as they were published, with nothing merged or dequantized."""
    folder = Path(str(settings.path)).expanduser()
    return folder if folder.is_dir() else hub.download(str(settings.path), settings.revision, weights)


def is_on_hub(settings: ModelConfig) -> bool:
    path = str(settings.path)
    return not (path.startswith(RANDOM_PREFIX) or Path(path).expanduser().is_dir())


def model_config(model: Model) -> dict[str, Any]:
    """Return the model's `config.json`, without building a random model."""
    path = str(_settings(model).path)
    if path.startswith(RANDOM_PREFIX):
        return random_shape(path)
    return read_json(model_folder(model, weights=False) / "config.json")


def folder_at_hand(settings: ModelConfig) -> Path | None:
    """Return the model's folder if it needs no download and no building, or else None."""
    folder = Path(str(settings.path)).expanduser()
    return folder if folder.is_dir() else hub.cached(str(settings.path), settings.revision)


def config_at_hand(settings: ModelConfig) -> dict[str, Any] | None:
    """Return `config.json` with no download: from a folder, the hub's cache, or the copies that ship with Rota."""
    folder = folder_at_hand(settings)
    if folder and (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
        return config_at_hand(_base_of(folder))
    if not is_on_hub(settings):
        return model_config(settings)
    return read_json(folder / "config.json") if folder else shipped_configs().get(str(settings.path))


def load_tokenizer(model: Model) -> Any:
    from transformers import AutoTokenizer

    settings, folder = _settings(model), model_folder(model, weights=False)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    except (OSError, ValueError, ImportError) as error:
        raise Refusal(f"The tokenizer of '{settings.path}' does not load: {error}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # transformers makes an empty one from no files
        raise Refusal(f"'{settings.path}' has no tokenizer. Save the model's tokenizer beside its config.json.")
    return tokenizer


def copy_side_files(source: Path, target: Path) -> None:
    for name in side_files(source):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, target / name)


def _settings(model: Model) -> ModelConfig:
    return ModelConfig(path=model) if isinstance(model, str) else model


def _dequantised(folder: Path, settings: ModelConfig, weights: bool) -> Path:
    config = read_json(folder / "config.json")
    quantisation = config.get("quantization_config") or text_config(config).get("quantization_config")
    if not quantisation:
        return folder
    method = quantisation.get("quant_method", "an unnamed method")
    if method not in DEQUANTISED:
        raise Refusal(
            f"'{settings.path}' is quantised by {method}, which transformers cannot undo. Name the original model."
        )

    def write(target: Path) -> None:
        copy_side_files(folder, target)
        with_torch("stages.models.converting:dequantise", folder, target, settings.trust_remote_code)

    return built("dequantised", stamps(folder), write) if weights else folder


def _base_of(adapter: Path) -> ModelConfig:
    described = read_json(adapter / ADAPTER_CONFIG)
    name = described.get("base_model_name_or_path")
    if not name or Path(name).resolve() == adapter.resolve():
        raise Refusal(f"The peft adapter '{adapter}' names no base model in its {ADAPTER_CONFIG}.")
    return ModelConfig(name, revision=described.get("revision"))


def _merged(adapter: Path, settings: ModelConfig, weights: bool) -> Path:
    described = read_json(adapter / ADAPTER_CONFIG)
    if (adapter / "config.json").is_file() and has_weights(adapter):  # it lies in its base model's folder
        base = _dequantised(adapter, settings, weights)
    else:
        base = model_folder(replace(_base_of(adapter), trust_remote_code=settings.trust_remote_code), weights)

    def write(target: Path) -> None:
        copy_side_files(base, target)
        copy_side_files(adapter, target)
        config = read_json(base / "config.json")
        if described.get("task_type") == "SEQ_CLS" and not metadata.is_classifier(config):
            named = " ".join(config.get("architectures") or ())
            config |= metadata.scalar_classifier(re.sub("(For[A-Z][A-Za-z]*|LMHeadModel|Model)$", "", named))
        (target / "config.json").write_text(json.dumps(config))
        if weights:
            with_torch("stages.models.converting:merge_adapter", adapter, base, target, settings.trust_remote_code)

    return built("merged", [weights, stamps(base, adapter)], write)
