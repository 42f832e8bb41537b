"""A `Processor` is the model's own processor: it gives an image's pixels, and the tokens that stand for it."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from conf.errors import Refusal, suggest
from stages.images.files import BadImage, pillow

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # older models have the first
OWN_ARGS = ("return_tensors", "device", "data_format", "input_data_format", "return_row_col_info")
SIZES_KEPT = 4096
TRIAL_SIZE = (96, 64)


class Processor:
    """It always uses transformers' Pillow back end, since torchvision's gives other pixels, and may be missing."""

    def __init__(self, folder: Path, config: Mapping[str, Any], args: Mapping[str, Any], name: str) -> None:
        import transformers

        pillow()
        self._args = dict(args)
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
        self._check_args(name)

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
        resizes = self._args.get("do_resize", processor.do_resize)  # which the count takes for granted
        return count(height, width, dict(self._args)) if count and resizes else None

    def _process(self, images: Sequence[Any], **options: Any) -> Any:
        text = self.template_token * len(images)
        return self._processor(text=[text], images=[list(images)], **self._args | options)

    def _own_id(self) -> int:
        return int(self._processor.image_token_ids[0])

    def _check_args(self, name: str) -> None:
        known = set(self._processor.image_processor.valid_kwargs.__annotations__) - set(OWN_ARGS)
        for key in self._args:
            if key not in known:
                raise Refusal(
                    f"data.processor_args.{key} is no argument of the processor of '{name}'. {suggest(key, known)}"
                )
        if not self._args:
            return
        try:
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
