"""This module runs in the SGLang server, in the place of its multimodal processor. It may not import Rota.

SGLang's own finds images by their placeholders, so one that the policy has sampled would fail the request or shift an
image. `SpanProcessor` leaves the ids as they are, and puts each image at the span that `images.ServerImages` names.
"""

import asyncio
import json
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from sglang.srt.managers.schedule_batch import Modality, MultimodalDataItem, MultimodalProcessorOutput
from sglang.srt.multimodal.processors.base_processor import BaseMultimodalProcessor

ARCHITECTURES = ("Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe")
GRID = "image_grid_thw"
IMAGES_KEPT = 32  # as pixels, for the rest of a group and for later turns


class SpanProcessor(BaseMultimodalProcessor):
    models = tuple(type(f"{name}ForConditionalGeneration", (), {}) for name in ARCHITECTURES)  # SGLang reads the names
    prefer_tokenized_input = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pixels = lru_cache(IMAGES_KEPT)(self._start_reading)

    async def process_mm_data_async(self, image_data: list[str], input_text: list[int], **_: Any) -> Any:
        images, items = list(map(json.loads, image_data)), []
        for image, reading in [(image, self._pixels(image["file"])) for image in images]:
            pixels = await asyncio.shield(reading)  # other requests wait for it, also if this one is aborted
            tokens = int(pixels[GRID].prod()) // self.spatial_merge_size**2
            if tokens != image["length"]:
                raise ValueError(f"its transformers gives an image {tokens} tokens, and Rota's {image['length']}")
            item = MultimodalDataItem(
                modality=Modality.IMAGE,
                feature=pixels["pixel_values"],
                offsets=[(image["start"], image["start"] + tokens - 1)],
                model_specific_data={GRID: pixels[GRID]},
            )
            item.set_hash(image["key"])
            items.append(item)
        positions = self._positions(len(input_text), items)
        return MultimodalProcessorOutput(
            input_ids=input_text,
            padded_input_ids=MultimodalProcessorOutput.build_padded_input_ids(input_text, items),
            mm_items=items,
            im_token_id=self.hf_config.image_token_id,
            mrope_positions=positions,
            mrope_position_delta=(positions.max() + 1 - len(input_text)).reshape(1, 1),
        )

    def _start_reading(self, file: str) -> asyncio.Future[Any]:
        def read() -> Any:
            with Image.open(file) as image:
                return self._processor.image_processor(images=[image], return_tensors="pt", **self.image_config)

        return asyncio.ensure_future(asyncio.to_thread(read))

    def _positions(self, length: int, items: list[Any]) -> torch.Tensor:
        """Return Qwen's positions as [3, length]. An image takes as many as its longer side has tokens."""
        positions = torch.arange(length).repeat(3, 1)
        for item in items:
            ((first, last),) = item.offsets
            rows, columns = (item.model_specific_data[GRID][0, 1:] // self.spatial_merge_size).tolist()
            places = torch.arange(rows * columns)
            within = torch.stack([torch.zeros_like(places), places // columns, places % columns])
            positions[:, first : last + 1] = positions[0, first] + within
            positions[:, last + 1 :] -= rows * columns - max(rows, columns)
        return positions
