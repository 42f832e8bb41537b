"""From a model's `path` to a local folder that transformers can load."""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from filelock import FileLock

from conf.catalog import shipped_configs
from conf.errors import Refusal, suggest

RANDOM_PREFIX = "random:"
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<turn>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def model_folder(path: str, weights: bool = True) -> Path:
    """The folder for a hub name, a folder or `random:NAME`. Without `weights`, only small files are fetched."""
    if path.startswith(RANDOM_PREFIX):
        return _random_model(path)
    folder = Path(path).expanduser()
    if not folder.is_dir():
        folder = _download(path, weights)
    if not (folder / "config.json").is_file():
        if (folder / "export" / "config.json").is_file():
            raise Refusal(f"'{path}' is a run directory. Its model is '{folder / 'export'}'.")
        raise Refusal(f"'{path}' has no config.json, so it is not a model in Hugging Face's format.")
    return folder


def load_tokenizer(path: str) -> Any:
    from transformers import AutoTokenizer

    folder = model_folder(path, weights=False)
    try:
        return AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise Refusal(f"The tokenizer of '{path}' does not load: {error}") from error


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str]) -> Path:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))

    try:
        folder = fetch([*SMALL_FILES, "*.safetensors"] if weights else SMALL_FILES)
        return fetch(["pytorch_model*.bin"]) if weights and not any(folder.glob("*.safetensors")) else folder
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), "")
        raise Refusal(
            f"The model '{name}' is not a folder here, and the hub did not give it ({type(error).__name__}: {cause}).\n"
            "Check the name. A gated model needs HF_TOKEN."
        ) from error


def _random_model(path: str) -> Path:
    known = {name: config for name, config in shipped_configs().items() if name.startswith(RANDOM_PREFIX)}
    if path not in known:
        raise Refusal(f"There is no model '{path}'. {suggest(path, known)}")
    recipe = hashlib.sha256(json.dumps([known[path], SPECIAL_TOKENS, CHAT_TEMPLATE]).encode()).hexdigest()[:12]
    cache = Path(tempfile.gettempdir()) / f"rota-models-{os.getuid()}"
    cache.mkdir(mode=0o700, exist_ok=True)
    folder = cache / f"{path.removeprefix(RANDOM_PREFIX)}-{recipe}"
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            aside = Path(tempfile.mkdtemp(dir=cache))
            _write_random_model(known[path], aside)
            aside.rename(folder)
    return folder


def _write_random_model(shape: dict[str, Any], folder: Path) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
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
        loader.from_config(config).save_pretrained(folder)
