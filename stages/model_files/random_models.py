"""A `random:NAME` model is small, has seeded weights and a byte tokenizer, and is built on first use."""

from pathlib import Path
from typing import Any

from conf.catalog import shipped_configs
from conf.errors import Refusal, suggest
from stages.model_files.built import built

RANDOM_PREFIX = "random:"
SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<turn>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def random_vocabulary() -> dict[str, int]:
    """Return the special tokens, and then a token for each byte in GPT-2's printable alphabet."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = map(chr, [*printable, *range(256, 512 - len(printable))])
    return {token: index for index, token in enumerate([*SPECIAL_TOKENS, *alphabet])}


def random_shape(path: str) -> dict[str, Any]:
    known = {name: config for name, config in shipped_configs().items() if name.startswith(RANDOM_PREFIX)}
    if path not in known:
        raise Refusal(f"There is no model '{path}'. {suggest(path, known)}")
    return known[path]


def random_model(path: str) -> Path:
    shape = random_shape(path)
    recipe = [shape, SPECIAL_TOKENS, CHAT_TEMPLATE]
    return built(path.removeprefix(RANDOM_PREFIX), recipe, lambda folder: _write_random_model(shape, folder))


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
