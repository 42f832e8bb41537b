"""A pretrained model, with its own processor and template, gives the answers that transformers does."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers.image_utils import load_image

from conf.load import CONF_DIR
from conf.schema import SamplingConfig
from stages.engines.responses import respond
from stages.model_files.folders import model_folder
from tests.images.engines import image_batch, seeing
from tests.images.tiny import user

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("alone")]


@pytest.mark.parametrize(
    "args", [{"do_image_splitting": False}, {"size": {"longest_edge": 1024}}], ids=["whole", "in tiles"]
)
def test_greedy_answers_are_those_of_generate(args, tmp_path):
    folder = Path(model_folder("HuggingFaceTB/SmolVLM-256M-Instruct"))
    rows = map(json.loads, (CONF_DIR / "data/circles_eval.jsonl").read_text().splitlines()[1:3])
    one, other = (load_image(row["image"]).crop((0, 0, 192, 96 if "size" in args else 192)) for row in rows)
    dialogues = [[user(one, "Describe the picture.")], [user(other, "Describe the picture.")]]
    if "size" not in args:
        dialogues += [[user("Is ", one, " the same as ", other, "?")], [user("What is a circle?")]]
    sampler = seeing("sampler", folder, tmp_path, processor_args=args)
    batch = image_batch(folder, tmp_path, dialogues, processor_args=args)
    generated = respond(sampler, batch, np.arange(len(batch)), SamplingConfig(max_new_tokens=20, temperature=0))

    processor = transformers.AutoProcessor.from_pretrained(folder, **args)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    for messages, prompt, response in zip(dialogues, batch["prompt_ids"], generated.response_ids, strict=True):
        inputs = processor.apply_chat_template(messages, **options)
        assert [*prompt, *response] == model.generate(**inputs, max_new_tokens=20, do_sample=False)[0].tolist()
