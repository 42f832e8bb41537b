"""A `Processor` is the model's own processor: it gives an image's pixels, and the tokens that stand for it."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from conf.errors import Refusal, suggest
from stages.images.files import BadImage, pillow

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # older models have the first
OWN_ARGS = ("return_tensors", "device", "data_format", "input_data_format", "return_row_col_info")
EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Qwen's older names for its `size`
SIZES_KEPT = 4096
TRIAL_SIZE = (96, 64)


class Processor:
    """It always uses transformers' Pillow back end, since torchvision's gives other pixels, and may be missing."""

    def __init__(self, folder: Path, config: Mapping[str, Any], args: Mapping[str, Any], name: str) -> None:
        import transformers

        pillow()
        self.settings: dict[str, Any] = {}  # `args`, as the processor's files state them
        try:
            whole = getattr(transformers, _processor_name(config["model_type"]))
            self._processor = _without_video(whole).from_pretrained(folder, backend="pil")
        except Exception as error:
            raise Refusal(f"The processor of '{name}' does not load: {' '.join(str(error).split())}") from error
        self.template_token: str = self._processor.image_token  # which a chat template writes for an image
        self.placeholder_id: int = config.get("image_token_id") or config.get("image_token_index") or self._own_id()
        self.placeholder: str = self._processor.tokenizer.convert_ids_to_tokens(self.placeholder_id)
        self._by_tiling: dict[Hashable, str] = {}
        self.expansion = lru_cache(SIZES_KEPT)(self._expansion)
        if args:
            self._adopt(args, name)

    def pixels(self, images: Sequence[Any]) -> Mapping[str, Any]:
        """Return the processor's tensors for PIL images, as those of one prompt."""
        return self._process(images, return_tensors="pt")

    def least_pixels(self) -> Mapping[str, Any]:
        """Return the tensors of a small blank image, which is not cut into tiles."""
        whole = {"do_image_splitting": False} if hasattr(self._processor.image_processor, "do_image_splitting") else {}
        return self._process([pillow().Image.new("RGB", TRIAL_SIZE)], return_tensors="pt", **whole)

    def _expansion(self, width: int, height: int) -> str:
        """Return the text that the processor puts in the place of an image of this size."""
        try:
            tiling = self._tiling(width, height)
            if tiling in self._by_tiling:
                return self._by_tiling[tiling]
            blank = pillow().Image.new("RGB", (width, height))
            ((replaced,),) = self._process([blank], return_text_replacement_offsets=True)["text_replacement_offsets"]
        except ValueError as error:
            raise BadImage(f"is refused by the model's processor: {error}") from None
        if tiling is not None:
            self._by_tiling[tiling] = replaced["replacement"]
        return str(replaced["replacement"])

    def _tiling(self, width: int, height: int) -> Hashable:
        """Return the count of tiles or patches, which says an image's tokens without resizing it, or None."""
        processor = self._processor.image_processor
        count = getattr(processor, "get_number_of_image_patches", None)
        # The count takes for granted that the image is resized, and to a whole number of tiles along its longer side.
        splits = getattr(processor, "do_image_splitting", False)
        is_uneven = splits and processor.size["longest_edge"] % processor.max_image_size["longest_edge"]
        return count(height, width, {}) if count and processor.do_resize and not is_uneven else None

    def _process(self, images: Sequence[Any], **options: Any) -> Any:
        text = self.template_token * len(images)
        return self._processor(text=[text], images=[list(images)], **self.settings | options)

    def _own_id(self) -> int:
        return int(self._processor.image_token_ids[0])

    def _adopt(self, args: Mapping[str, Any], name: str) -> None:
        """Make `args` the image processor's own settings. Some releases of transformers pass over one in a call."""
        stored = self._processor.image_processor
        known = set(stored.valid_kwargs.__annotations__) - set(OWN_ARGS)
        for key in args.keys() - known:
            raise Refusal(
                f"data.processor_args.{key} is no argument of the processor of '{name}'. {suggest(key, known)}"
            )
        try:
            self.settings = {key: value for key, value in args.items() if key not in EDGES}
            if edges := {edge: args[key] for key, edge in EDGES.items() if key in args}:
                self.settings["size"] = stored.to_dict()["size"] | args.get("size", {}) | edges
            self._processor.image_processor = type(stored).from_dict(stored.to_dict() | self.settings)
            self.expansion(*TRIAL_SIZE)
        except Exception as error:
            cause = " ".join(str(error).split())
            raise Refusal(f"data.processor_args do not suit the processor of '{name}': {cause}") from error


def _processor_name(family: str) -> str:
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    return str(PROCESSOR_MAPPING_NAMES[family])


def _without_video(processor_class: Any) -> Any:
    """Return the class without its video processor, which cannot be loaded without torchvision."""

    class WithoutVideo(processor_class):
        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in processor_class.get_attributes() if name != "video_processor"]

    WithoutVideo.__name__ = processor_class.__name__
    return WithoutVideo
