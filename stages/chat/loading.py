"""This module builds the `Chat` of a model's folder, under a run's settings."""

import re
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.schema import ModelConfig
from conf.schema.data import DataConfig
from conf.text_files import decoded
from stages.chat import Unrenderable
from stages.chat.images import ImageTokens
from stages.chat.template import TemplateOptions
from stages.chat.tokens import Chat
from stages.images.families import image_obstacle
from stages.images.processing import Processor
from stages.model_files.folders import Model, load_tokenizer, model_folder
from stages.model_files.metadata import read_json, text_config

MAX_TEMPLATE_BYTES = 2**20


def load_chat(model: Model, options: TemplateOptions) -> Chat:
    folder, tokenizer = model_folder(model, weights=False), load_tokenizer(model)
    of_the_processor = _optional(folder / "chat_template.json").get("chat_template")  # a multimodal model's
    tokenizer.chat_template = tokenizer.chat_template or of_the_processor
    settings, images = ModelConfig(model) if isinstance(model, str) else model, None
    if settings.see_images:
        is_replaced = options.text or (folder / "chat_template.jinja").is_file()
        template = None if is_replaced else of_the_processor
        images = ImageTokens(partial(load_processor, settings, options.processor_args), template)
    has_a_processor = not image_obstacle(read_json(folder / "config.json"))
    return Chat(tokenizer, options, declared_stops(folder), images, has_a_processor)


def load_processor(model: ModelConfig, args: dict[str, Any]) -> Processor:
    folder = model_folder(model, weights=False)
    config = read_json(folder / "config.json")
    if obstacle := image_obstacle(config):
        raise Unrenderable(f"it has an image, which the model cannot take: {obstacle}")
    return Processor(folder, config, args, str(model.path))


def declared_stops(folder: Path) -> list[int]:
    config = read_json(folder / "config.json")
    sections = (_optional(folder / "generation_config.json"), config, text_config(config))
    named = (section.get("eos_token_id") for section in sections)
    return [token for ids in named if ids is not None for token in (ids if isinstance(ids, list) else [ids])]


def template_options(settings: DataConfig) -> TemplateOptions:
    try:
        datetime.fromisoformat(settings.template_time or "2000-01-01")
    except ValueError:
        raise Refusal(f"data.template_time is '{settings.template_time}'. Write it as 2025-01-31T09:00.") from None
    text = template_text(settings.chat_template)
    return TemplateOptions(text, settings.template_args, settings.template_time, settings.processor_args)


def template_text(given: str | None) -> str | None:
    """Read `data.chat_template`: a Jinja file, a JSON file with a `chat_template`, or the template itself."""
    if not given or "{{" in given or "{%" in given:
        return given
    file = Path(given)
    try:
        if file.stat().st_size > MAX_TEMPLATE_BYTES:
            raise Refusal(f"data.chat_template: '{file}' has over {MAX_TEMPLATE_BYTES:,} bytes, which is the limit.")
        text: Any = re.sub(r"\r\n?", "\n", decoded(file.read_bytes(), f"data.chat_template: '{file}'"))
    except OSError as error:
        raise Refusal(f"data.chat_template: '{file}' cannot be read: {error.strerror}.") from None
    if file.suffix.lower() == ".json":
        text = read_json(file).get("chat_template")
    if not isinstance(text, str) or "{{" not in text:
        raise Refusal(f"data.chat_template: '{file}' holds no Jinja template.")
    return text


def _optional(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}
