"""Engines that see images, and batches made of the same messages that transformers is given."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch.distributed as dist

from conf.schema import Config, DataConfig, RuntimeConfig
from stages.batch import Ragged
from stages.chat.loading import load_chat
from stages.chat.template import TemplateOptions
from stages.engines.base import RankContext, create_engine
from stages.engines.settings import EngineSettings
from stages.images.spans import spans_of
from stages.images.store import ImageStore
from tests.engines.support import SCRATCH, batch_of, spec_of
from tests.images.tiny import file_of, picture, user

ONE, OTHER, WIDE, TALL = picture(1), picture(2), picture(3, (120, 40)), picture(4, (33, 70))
# Two images with equal text, a group of two, a row of text alone, and several images in a row and across turns.
DIALOGUES = [
    [user(ONE, "What is it?")],
    [user(OTHER, "What is it?")],
    [user(ONE, "What is it?")],
    [user("Only words here.")],
    [user("Is ", WIDE, " like ", TALL, "?")],
    [
        user(TALL, "First."),
        {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]},
        user(ONE, ONE, "And?"),
    ],
]


def seeing(kind, model, run, shared=None, runtime=None, processor_args=None, device="cpu", **settings):
    """An engine of the run in the folder `run`."""
    config = Config(
        runtime=RuntimeConfig(output_dir=str(run), **(runtime or {})),
        data=DataConfig(processor_args=processor_args or {}),
    )
    scratch = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    rank_context = RankContext(EngineSettings.of(config), scratch, device, dist.get_rank(), dist.get_world_size())
    spec = spec_of(kind, model, shares=shared and shared.spec.name, **settings)
    return create_engine(replace(spec, sees_images=True), rank_context, shared)


def as_rota_has(messages, run):
    """Stores the images in the run, and returns the messages with references."""
    store = ImageStore(Path(run, "images"))

    def text(part):
        return part["text"] if part["type"] == "text" else store.add(file_of(part["image"])).text

    return [{"role": one["role"], "content": "".join(map(text, one["content"]))} for one in messages]


def image_batch(model, run, dialogues=DIALOGUES, responses=None, processor_args=None):
    chat = load_chat(str(model), TemplateOptions(processor_args=processor_args or {}))
    prompts = chat.encode_prompts([as_rota_has(messages, run) for messages in dialogues])
    rng = np.random.default_rng(0)
    responses = responses or [rng.integers(4, 260, 2 + row) for row in range(len(prompts))]
    return batch_of(prompts, responses, image_spans=Ragged.from_rows(map(spans_of, prompts), np.int64))
