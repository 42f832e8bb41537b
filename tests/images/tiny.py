"""Tiny random vision-language models with their families' own processors and templates, and pictures for them."""
# ruff: noqa: C408

import io
import json
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from stages.model_files.folders import load_tokenizer
from tests.models.tiny import tiny_config

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
SCRATCH = tempfile.TemporaryDirectory(prefix="rota-images-")
QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
GEMMA_TOKENS = dict(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
SIGLIP = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2, patch_size=8)
QWEN_TOWER = dict(depth=3, hidden_size=16, intermediate_size=24, num_heads=2, out_hidden_size=32, patch_size=8)
QWEN_PROCESSOR = dict(patch_size=8, merge_size=2, size=dict(shortest_edge=32 * 32, longest_edge=64 * 96))
TILES = dict(size=dict(longest_edge=64), max_image_size=dict(longest_edge=32))
# By family: its template among TRL's, its image processor with that one's settings, and its tower's settings.
FAMILIES = {
    "idefics3": ("idefics3", "Idefics3", TILES, SIGLIP | dict(image_size=32)),
    "llava": ("llava_next", "CLIP", dict(size=dict(shortest_edge=24), crop_size=24), SIGLIP | dict(image_size=24)),
    "gemma3": ("gemma3", "Gemma3", dict(size=dict(height=32, width=32)), SIGLIP | dict(image_size=32)),
    "qwen2_vl": (
        "qwen2_5_vl",
        "Qwen2VL",
        QWEN_PROCESSOR,
        dict(depth=2, embed_dim=16, hidden_size=32, num_heads=2, patch_size=8),
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        "Qwen2VL",
        QWEN_PROCESSOR,
        QWEN_TOWER | dict(window_size=32, fullatt_block_indexes=[1]),
    ),
    "qwen3_vl": (
        "qwen3_vl",
        "Qwen2VL",
        QWEN_PROCESSOR,
        QWEN_TOWER | dict(num_position_embeddings=16, deepstack_visual_indexes=[0, 1]),
    ),
    "qwen3_5": ("qwen3_5_nothink", "Qwen2VL", QWEN_PROCESSOR, QWEN_TOWER | dict(num_position_embeddings=16)),
}
FAMILIES |= {"qwen3_vl_moe": FAMILIES["qwen3_vl"], "qwen3_5_moe": FAMILIES["qwen3_5"]}


def picture(seed, size=(64, 48)):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.NEAREST)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def rows_with_pictures(folder, count=8, name="rows.jsonl", first_seed=0, **columns):
    """Saves rows with equal text and a picture each, and returns their file."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for seed in range(first_seed, first_seed + count):
        picture(seed, (64, 32 + 16 * (seed % 3))).save(folder / f"{seed}.png")
        rows.append({"prompt": "What is it?", "image": f"{seed}.png", "seed": seed, **columns})
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


@cache
def vlm(family, seed=0):
    return save_vlm(Path(SCRATCH.name, f"{family}-{seed}"), family, seed)


def save_vlm(folder, family, seed=0, tower=None, **text):
    """`tower` and `text` change the settings of the two parts. Returns `folder`."""
    template, image_processor, processor_settings, vision = FAMILIES[family]
    tokenizer, settings, of_processor = _tokenizer(family), {}, {}
    ids = tokenizer.convert_tokens_to_ids
    if family.startswith("qwen"):
        settings = dict(image_token_id=ids("<|image_pad|>"), video_token_id=ids("<|video_pad|>"))
        settings |= dict(vision_start_token_id=ids("<|vision_start|>"), vision_end_token_id=ids("<|vision_end|>"))
    elif family == "gemma3":
        settings = dict(mm_tokens_per_image=16, image_token_index=tokenizer.image_token_id)
        settings |= dict(boi_token_index=tokenizer.boi_token_id, eoi_token_index=tokenizer.eoi_token_id)
        of_processor = dict(image_seq_length=16)
    elif family == "llava":
        settings = dict(image_token_index=ids("<image>"))
        of_processor = dict(patch_size=8, num_additional_image_tokens=1, vision_feature_select_strategy="default")
    else:
        settings, of_processor = (
            dict(image_token_id=ids("<image>"), scale_factor=2, pad_token_id=0),
            dict(image_seq_len=4),
        )

    text = dict(vocab_size=288, max_position_embeddings=2048, eos_token_id=tokenizer.eos_token_id) | text
    if family.startswith("qwen"):
        sections = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1], partial_rotary_factor=1.0)
        text = dict(rope_parameters=sections) | text
    shrunk = tiny_config(family, **text)
    vision = {"model_type": shrunk.vision_config.model_type, "initializer_range": 0.15, **vision, **(tower or {})}
    config = transformers.AutoConfig.for_model(
        family, text_config=shrunk.text_config.to_dict(), vision_config=vision, **settings
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for name, parameter in model.named_parameters():  # as drawn, a projector is zero or too small to show a fault
            if parameter.dim() == 2 and any(word in name for word in ("projector", "connector", "merger")):
                parameter.data.normal_(std=0.2)
    model.save_pretrained(folder)
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    getattr(transformers, f"{image_processor}ImageProcessorPil")(**processor_settings).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(of_processor))
    return folder


def _tokenizer(family):
    tokenizer = load_tokenizer("random:llama")
    if family.startswith("qwen"):
        tokenizer.add_special_tokens({"additional_special_tokens": QWEN_TOKENS, "eos_token": "<|im_end|>"})
    elif family == "gemma3":
        tokenizer.add_special_tokens(
            {"additional_special_tokens": ["<start_of_turn>", "<end_of_turn>", *GEMMA_TOKENS.values()]}
        )
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=GEMMA_TOKENS)
    else:
        tokenizer.add_special_tokens({"additional_special_tokens": IDEFICS_TOKENS})
    return tokenizer


@cache
def their_processor(folder):
    """transformers' own processor. That of Qwen has one for videos too, which needs torchvision."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    whole = getattr(
        transformers, PROCESSOR_MAPPING_NAMES[json.loads((folder / "config.json").read_text())["model_type"]]
    )
    attributes = classmethod(lambda _: ["image_processor", "tokenizer"])
    return type(whole.__name__, (whole,), {"get_attributes": attributes}).from_pretrained(folder, backend="pil")


def their_inputs(folder, messages, generates=True, **processor_args):
    """What transformers makes of messages whose parts hold PIL images."""
    processor = their_processor(folder)
    images = [part["image"] for one in messages for part in one["content"] if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=generates, tokenize=False)
    options = dict(return_tensors="pt", add_special_tokens=False, **processor_args)
    return dict(processor(text=[text], images=[images] if images else None, **options))


def their_logprobs(model, inputs, response):
    """The log-probabilities of `response` after one unpacked prompt, from its pixels."""
    response, length = torch.tensor(list(map(int, response)))[None], inputs["input_ids"].shape[1]
    inputs = inputs | {"input_ids": torch.cat([inputs["input_ids"], response], 1)}
    for name, fill in (("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)):
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], torch.full_like(response, fill)], 1)
    model.model.rope_deltas = None  # Qwen keeps those of its last row with an image
    return model(**inputs).logits[0, length - 1 : -1].log_softmax(-1).gather(1, response.T)[:, 0]


def user(*parts):
    return {
        "role": "user",
        "content": [
            {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one} for one in parts
        ],
    }
