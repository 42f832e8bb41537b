"""`images` samples and trains a small vision-language model on the GPU, beside transformers' own on the CPU."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from conf.schema import SamplingConfig
from gpu_check.on_gpu.comparing import Reference, Tolerances, expect
from gpu_check.on_gpu.models import SMALL_LLAMA, load_engine
from gpu_check.on_gpu.walk import offload_and_onload, update
from gpu_check.on_gpu.work import NEW_TOKENS, TEMPERATURE, batch_of
from stages.batch import Batch, Ragged
from stages.engines.formats import Dtype
from stages.engines.responses import respond
from stages.images.files import as_png, pillow
from stages.images.processing import Processor
from stages.images.spans import each_span, spans_of
from stages.images.store import ImageStore
from stages.model_files.folders import load_tokenizer
from stages.models.architectures import other_modalities

PLACEHOLDER, TOP_K = 260, 50
TEXT = {key: value for key, value in SMALL_LLAMA.items() if key != "model_type"} | {"vocab_size": 264}
TOWER = {"hidden_size": 64, "intermediate_size": 64, "patch_size": 8}
# Between them they have all that sets a family apart: positions of its own, features inside layers, and a mask.
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_vl": {
        "tokens": {"image_token": "<|image_pad|>"},
        "processor": ("Qwen2VL", {"patch_size": 8, "size": {"shortest_edge": 1024, "longest_edge": 4096}}, {}),
        "config": {
            "image_token_id": PLACEHOLDER,
            "text_config": TEXT | {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [12, 10, 10]}},
            "vision_config": TOWER
            | {"depth": 2, "num_heads": 1, "out_hidden_size": 64, "deepstack_visual_indexes": [0]},
        },
    },
    "gemma3": {
        "tokens": {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
        "processor": ("Gemma3", {"size": {"height": 32, "width": 32}}, {"image_seq_length": 16}),
        "config": {
            "image_token_index": PLACEHOLDER,
            "mm_tokens_per_image": 16,
            "text_config": TEXT | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": TOWER
            | {"num_hidden_layers": 2, "num_attention_heads": 1, "image_size": 32, "vision_use_head": False},
        },
    },
}


class SeeingReference(Reference):
    """A `SeeingReference` is given each row's pixels."""

    def __init__(self, path: Path, store: ImageStore, processor: Processor, trains_vision: bool) -> None:
        model = transformers.AutoModelForImageTextToText.from_pretrained(
            path, dtype=torch.float32, attn_implementation="eager"
        )
        for name in () if trains_vision else other_modalities(model):
            model.get_parameter(name).requires_grad_(False)
        self.use(model)
        self._store, self._processor = store, processor

    def logits(self, ids: Tensor, row: Batch) -> Tensor:
        images = [self._store.open(span.digest) for span in each_span(row["image_spans"][0])]
        inputs: dict[str, Any] = {}
        if images:
            processed, is_image = self._processor.pixels(images), ids == self._processor.placeholder_id
            inputs = {name: value for name, value in processed.items() if name.startswith(("pixel_", "image_"))}
            inputs["token_type_ids" if "token_type_ids" in processed else "mm_token_type_ids"] = is_image.long()[None]
        return self.model(input_ids=ids[None], use_cache=False, **inputs).logits[0]


def images(family: str, dtype: Dtype, **settings: Any) -> str:
    """Sample with CUDA graphs, infer and update, on prompts with up to two images. `settings` are the trainer's."""
    compare, path, run = Tolerances(dtype), _save_model(family), Path(tempfile.mkdtemp())
    runtime, store = {"output_dir": str(run)}, ImageStore(run / "images")
    trainer = load_engine("trainer", path, dtype, runtime=runtime, sees_images=True, **settings)
    sampler = load_engine("sampler", path, dtype, runtime=runtime, sees_images=True)
    expect(trainer.network.packed, f"load: a slow path was taken. {' '.join(trainer.warnings)}")
    reference = SeeingReference(path, store, sampler.chat.images.processor, trainer.spec.trains_vision)

    draw = np.random.default_rng(0)
    one, other = (
        store.add(as_png(pillow().Image.fromarray(draw.integers(0, 256, (48, width, 3), np.uint8)))).text
        for width in (64, 32)
    )
    prompts = [sampler.chat.ids(text) for text in (f"A {one}?", f"A {other}?", f"A {one}?", "None?", f"{other} {one}?")]
    spans = Ragged.from_rows(map(spans_of, prompts), np.int64)
    # transformers refuses a row in which a placeholder was sampled, and top-k leaves that token out.
    sampling = SamplingConfig(max_new_tokens=NEW_TOKENS, temperature=TEMPERATURE, top_k=TOP_K, ignore_eos=True)
    for version in (1, 2):
        asked = Batch({"prompt_ids": Ragged.from_rows(prompts, np.int32), "image_spans": spans})
        generated = respond(sampler, asked, np.arange(len(prompts)), sampling)
        expect(sampler.cache._graphs, "sample: no CUDA graph was captured")
        batch = batch_of(prompts, list(generated.response_ids)).with_columns(image_spans=spans)
        expected = reference.logprobs(batch)
        compare.logprobs(f"sample {version}", generated.logprobs.values, expected)
        compare.logprobs(f"infer {version}", trainer.logprobs(batch, TEMPERATURE).values, expected)
        update(trainer, reference, batch, compare)
        offload_and_onload(trainer)
        sampler.receive_weights(trainer.weight_buckets(), version)
    return compare.summary()


def _save_model(family: str) -> Path:
    described, folder = MODELS[family], Path(tempfile.mkdtemp())
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **described["config"])
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # which begins at zero
            parameter.data.normal_(std=0.02)
    model.get_output_embeddings().weight.data[PLACEHOLDER] = 0  # its logit is then 0, and half of the others are above
    model.save_pretrained(folder)
    load_tokenizer("random:llama").save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=described["tokens"]).save_pretrained(folder)
    name, of_images, of_processor = described["processor"]
    getattr(transformers, f"{name}ImageProcessorPil")(**of_images).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(of_processor))
    return folder
