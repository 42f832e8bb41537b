import copy
import csv
import io
import json
from functools import cache

from conf.load import load_config
from conf.schema import ModelConfig
from stages.chat.loading import template_options
from stages.chat.template import TemplateOptions
from stages.data.dataset import load_dataset
from stages.data.tokenizer import Tokenizer


@cache
def _settings(*overrides):
    return load_config(overrides)


@cache
def _tokenizer(path):
    return Tokenizer(ModelConfig(path), TemplateOptions())


def load(source, *overrides, model=None, held_out=False):
    config = copy.deepcopy(_settings(*overrides))
    paths = [str(one) for one in source] if isinstance(source, list) else str(source)
    config.runtime.data_path = config.runtime.eval_data_path = paths
    is_plain = model and template_options(config.data) == TemplateOptions()
    return load_dataset(config, model, held_out, _tokenizer(model) if is_plain else None)


def examples(data):
    return data.examples(range(len(data)))


def prompts(data):
    return [example.prompt for example in examples(data)]


def saved(file, content):
    """Rows are saved as JSON Lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([list(rows[0]), *([row.get(key) for key in rows[0]] for row in rows)])
    return text.getvalue()


def chat(*turns):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
