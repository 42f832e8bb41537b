"""A `Tower` turns images into the features that stand in for their tokens' embeddings.

It is the model's vision encoder with its projector. Frozen, it encodes each image alone, so that the result is the same
in every engine, and the engines of a run share that result through a `FeatureCache`.
"""

import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from stages.chat.loading import load_processor
from stages.distributed.weights import Weights
from stages.engines.base import Meter, ModelSpec, RankContext
from stages.images.processing import PROCESSOR_FILES, Processor
from stages.images.store import IMAGE_FEATURES
from stages.model_files.folders import model_folder
from stages.model_files.metadata import read_json
from stages.models.architectures import body_of
from stages.models.feature_cache import FeatureCache
from stages.models.skeleton import Skeleton
from stages.uploads import upload

GRID = "image_grid_thw"  # the processor's count of an image's patches, from which Qwen's positions follow
GRIDS_KEPT = 2**16


class Tower:
    def __init__(self, skeleton: Skeleton, weights: Weights, spec: ModelSpec, rank_context: RankContext) -> None:
        settings = rank_context.settings
        self._body, self._spec, self._device = body_of(skeleton.model), spec, rank_context.device
        self._weights = [weight for name, weight in weights.items() if name in skeleton.non_text]
        self._size = sum(torch.Size(weight.shape).numel() for weight in self._weights)
        self._args = settings.chat.processor_args if spec.gets_tokens else {}  # a reward model has its own
        self._images = settings.images
        self._cache = FeatureCache(settings.images.folder.with_name(IMAGE_FEATURES), settings.image_cache_gb)
        self._grids: dict[str, Tensor] = {}
        self._identity: str | None = None

    @cached_property
    def processor(self) -> Processor:
        return load_processor(self._spec.settings, self._args)

    @property
    def runs_in_every_pass(self) -> bool:
        """Return whether a pass without images must run the tower too, since ZeRO needs the same calls on all ranks."""
        is_needed = torch.is_grad_enabled() or self._spec.shards_weights
        return self._spec.trains_vision and is_needed and self._device != "meta"

    def features(self, digests: Sequence[str], meter: Meter) -> Tensor:
        """Return the images' features end to end, as [tokens, levels, width].

        Level 0 replaces a token's embedding. Qwen3-VL has further levels, which it adds after its first layers.
        """
        if not digests:
            return self._encoded(self.processor.least_pixels(), Meter())
        if self._spec.trains_vision:  # one call a pass, however many images each rank has
            return self._encoded(self._pixels(digests), meter, len(digests))
        return torch.cat([self._of_frozen_tower(digest, meter) for digest in digests])

    def grid(self, digest: str) -> Tensor:
        if digest not in self._grids:
            self._pixels([digest])
        return self._grids[digest]

    def weights_change(self) -> None:
        self._identity = None

    def _of_frozen_tower(self, digest: str, meter: Meter) -> Tensor:
        self._identity = self._identity or self._identify()
        name = f"{digest}.{self._identity}"
        if stored := self._cache.read(name):
            self._keep_grids([digest], stored)
            return stored["features"].to(self._device)
        pixels = self._pixels([digest])
        with torch.no_grad():
            features = self._encoded(pixels, meter)
        self._cache.write(name, {"features": features.cpu()} | ({GRID: pixels[GRID]} if GRID in pixels else {}))
        return features

    def _identify(self) -> str:
        """Return a hash of all that an image's features depend on. Models whose towers are equal get the same."""
        integers = {2: torch.int16, 4: torch.int32}
        sums = [weight.held.view(integers[weight.held.itemsize]).sum(dtype=torch.int64) for weight in self._weights]
        folder, config = model_folder(self._spec.settings, weights=False), self._body.config
        files = [read_json(folder / name) for name in PROCESSOR_FILES if (folder / name).is_file()]
        layers = [getattr(config, name, None) for name in ("vision_feature_layer", "vision_feature_select_strategy")]
        described = [torch.stack(sums).tolist(), files, self._args, layers, self._spec.dtype, self._device]
        return hashlib.blake2b(json.dumps(described, sort_keys=True).encode(), digest_size=8).hexdigest()

    def _pixels(self, digests: Sequence[str]) -> Mapping[str, Tensor]:
        pixels = self.processor.pixels(list(map(self._images.open, digests)))
        self._keep_grids(digests, pixels)
        return pixels

    def _keep_grids(self, digests: Sequence[str], tensors: Mapping[str, Tensor]) -> None:
        if len(self._grids) > GRIDS_KEPT:
            self._grids.clear()
        if GRID in tensors:
            self._grids.update(zip(digests, tensors[GRID], strict=True))

    def _encoded(self, pixels: Mapping[str, Tensor], meter: Meter, images: int = 1) -> Tensor:
        encode = self._body.get_image_features
        names = [name for name in inspect.signature(encode).parameters if name in pixels]
        inputs = {name: upload(pixels[name].numpy(), self._device) for name in names}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._spec.format.dtype)
        output = encode(**inputs, return_dict=True)
        patches = output.last_hidden_state.shape[:-1].numel()
        meter.images += images
        meter.flops += 2 * self._size * patches * (3 if torch.is_grad_enabled() else 1)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack(list(map(_by_token, levels)), dim=1)


def _by_token(features: Any) -> Tensor:
    """Return [tokens, width]. transformers gives one tensor for all images, or one for each."""
    return torch.cat(
        [part.reshape(-1, part.shape[-1]) for part in ([features] if torch.is_tensor(features) else features)]
    )


def tower_modules(model: Any) -> dict[str, nn.Module]:
    body, decoder = body_of(model), model.get_decoder()
    return {name: module for name, module in body.named_children() if module is not decoder}


def set_tower_apart(model: Any) -> None:
    """Take a frozen tower out of the tree of modules, while the model can still call it.

    ZeRO-3 then leaves it whole, so a rank runs it with no collective. No engine's faster kernels change its results.
    """
    body = body_of(model)
    for name, module in tower_modules(model).items():
        delattr(body, name)
        vars(body)[name] = module
