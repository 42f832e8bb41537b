"""From a model's `path` to a local folder that transformers can load."""

import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError, safe_open

from conf.catalog import shipped_configs
from conf.errors import Refusal, suggest

RANDOM_PREFIX = "random:"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<turn>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def model_folder(path: str, weights: bool = True) -> Path:
    """The folder for a hub name, a folder or `random:NAME`. Without `weights`, only small files are fetched.

    A LoRA adapter stands for its base model with the adapter merged in.
    """
    if path.startswith(RANDOM_PREFIX):
        return _random_model(path)
    folder = Path(path).expanduser()
    if not folder.is_dir():
        folder = _download(path, weights)
    if not (folder / "config.json").is_file():
        if (folder / ADAPTER_CONFIG).is_file():
            return _merged_adapter(folder, weights)
        if any((folder / "export" / name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
            raise Refusal(f"'{path}' is a run directory. Its model is '{folder / 'export'}'.")
        raise Refusal(f"'{path}' has no config.json, so it is not a model in Hugging Face's format.")
    return folder


def model_config(path: str) -> dict[str, Any]:
    """The model's `config.json`. A random model is not built for it."""
    if path.startswith(RANDOM_PREFIX):
        return _random_shape(path)
    return read_json(model_folder(path, weights=False) / "config.json")


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise Refusal(f"'{file}' is not a JSON object that can be read: {error}") from error


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that transformers would load, of those that are there."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    files = [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))] if index.is_file() else []
    return files if all(file.is_file() for file in files) else []


def stored_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    """The tensors of a safetensors file, from its header."""
    try:
        with safe_open(file, "numpy") as stored:
            return {name: tuple(stored.get_slice(name).get_shape()) for name in stored.offset_keys()}
    except SafetensorError as error:
        raise Refusal(f"'{file}' is damaged ({error}). Download or copy it again.") from error


def random_vocabulary() -> dict[str, int]:
    """The special tokens, then one for each byte in GPT-2's printable alphabet."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = map(chr, [*printable, *range(256, 512 - len(printable))])
    return {token: index for index, token in enumerate([*SPECIAL_TOKENS, *alphabet])}


def load_tokenizer(path: str) -> Any:
    from transformers import AutoTokenizer

    folder = model_folder(path, weights=False)
    try:
        return AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise Refusal(f"The tokenizer of '{path}' does not load: {error}") from error


@cache
def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def fetch(patterns: list[str]) -> Path:
        with nullcontext() if weights and sys.stderr.isatty() else disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*", "consolidated*"]))

    try:
        folder = fetch([*SMALL_FILES, "*.safetensors"] if weights else SMALL_FILES)
        return fetch(["pytorch_model*.bin"]) if weights and not weight_files(folder) else folder
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), "")
        raise Refusal(
            f"The model '{name}' is not a folder here, and the hub did not give it ({type(error).__name__}: {cause}).\n"
            "Check the name. A gated model needs HF_TOKEN."
        ) from error


def _merged_adapter(adapter: Path, weights: bool) -> Path:
    settings = read_json(adapter / ADAPTER_CONFIG)
    unusual = any(settings.get(key) for key in ("use_dora", "rank_pattern", "alpha_pattern", "lora_bias"))
    if unusual or settings.get("peft_type") != "LORA" or not settings.get("base_model_name_or_path"):
        raise Refusal(f"'{adapter}' is not a plain LoRA adapter that names its base model. Merge it with peft first.")
    if weights and not (adapter / ADAPTER_WEIGHTS).is_file():
        raise Refusal(f"The adapter '{adapter}' has no {ADAPTER_WEIGHTS}.")
    base = model_folder(settings["base_model_name_or_path"], weights)

    def write(folder: Path) -> None:
        for file in (file for source in (base, adapter) for pattern in SMALL_FILES for file in source.glob(pattern)):
            if file.name != ADAPTER_CONFIG and not file.name.endswith(".index.json"):
                shutil.copyfile(file, folder / file.name)
        config = read_json(folder / "config.json")
        named = " ".join(config.get("architectures") or ())
        if settings.get("task_type") == "SEQ_CLS" and not named.endswith("ForSequenceClassification"):
            head = re.sub("(ForCausalLM|LMHeadModel)$", "ForSequenceClassification", named)
            config |= {"architectures": [head], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
            (folder / "config.json").write_text(json.dumps(config))
        if weights:
            from stages.engines.adapter_files import write_merged

            write_merged(adapter, base, folder)

    files = sorted(file.resolve() for source in (base, adapter) for file in source.iterdir() if file.is_file())
    return _built("adapter", [weights, *([str(file), file.stat().st_mtime_ns] for file in files)], write)


def _random_shape(path: str) -> dict[str, Any]:
    known = {name: config for name, config in shipped_configs().items() if name.startswith(RANDOM_PREFIX)}
    if path not in known:
        raise Refusal(f"There is no model '{path}'. {suggest(path, known)}")
    return known[path]


def _random_model(path: str) -> Path:
    shape = _random_shape(path)
    recipe = [shape, SPECIAL_TOKENS, CHAT_TEMPLATE]
    return _built(path.removeprefix(RANDOM_PREFIX), recipe, lambda folder: _write_random_model(shape, folder))


def _built(name: str, recipe: Any, write: Callable[[Path], None]) -> Path:
    """A folder that one process writes, once for each recipe, and all of this user's then share."""
    home = Path(tempfile.gettempdir()) / f"rota-models-{os.getuid()}"
    home.mkdir(mode=0o700, exist_ok=True)
    folder = home / f"{name}-{hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:12]}"
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            aside = folder.with_suffix(".part")
            shutil.rmtree(aside, ignore_errors=True)  # left by a process that was killed
            aside.mkdir()
            write(aside)
            aside.rename(folder)
    return folder


def _write_random_model(shape: dict[str, Any], folder: Path) -> None:
    import torch
    import transformers
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    backend = Tokenizer(models.BPE(random_vocabulary(), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    pad, bos, eos, _ = SPECIAL_TOKENS
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=pad, bos_token=bos, eos_token=eos, chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)

    config = transformers.AutoConfig.for_model(**shape, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    scores = "num_labels" in shape
    loader = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(scores))
        model = loader.from_config(config)
    # Not `model.save_pretrained`, which writes nothing on a rank other than 0.
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    save_file(dict(model.named_parameters()), folder / "model.safetensors", {"format": "pt"})
