"""A byte tokenizer around any chat template, with the template's markers as tokens of their own."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from stages.chat.template import TemplateOptions
from stages.chat.tokens import Chat
from stages.model_files.random_models import random_vocabulary

TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
PLAIN = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
MARKER = re.compile(
    r"<[|\uff5c][^<>\s'\"]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|assistant)>"
)


def tokenizer_for(template, eos="</s>", special=()):
    backend = Tokenizer(models.BPE(random_vocabulary(), []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<s>", "</s>", "<turn>", *sorted({*MARKER.findall(template or ""), *special})])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token=eos, chat_template=template
    )


def chat_for(template, stops=(), **options):
    tokenizer = tokenizer_for(template, special=stops)
    return Chat(tokenizer, TemplateOptions(**options), tokenizer.convert_tokens_to_ids(list(stops)))


def real_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def folder_for(folder, template, **options):
    """A model without weights, which is all that the data needs."""
    tokenizer_for(template, **options).save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama", "max_position_embeddings": 2048}')
    return str(folder)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name="tide_table", arguments=None):
    function = {"name": name, "arguments": {"port": "north"} if arguments is None else arguments}
    return {"id": "call00001", "type": "function", "function": function}
