"""An `ImagePart` is an image in a request of any API. Once it is stored, its `text` is the image's reference."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

from pydantic import BaseModel, PrivateAttr

from stages.images.files import BadImage
from stages.images.references import ImageRef, split_at_images, without_images
from stages.rollout.images import RolloutImages

Detail = Literal["auto", "high", "original"] | None  # all mean the size that the model's processor chooses
NOT_FETCHED = "is an address or a file's id, and Rota fetches none. Send it in base64"


class ImagePart(BaseModel):
    _reference: str = PrivateAttr("")

    @property
    def text(self) -> str:
        return self._reference

    def take_base64(self) -> str:
        """Return the image's file, and forget it, since a rollout may keep its requests."""
        raise NotImplementedError


async def store_images(request: BaseModel, images: RolloutImages) -> None:
    """Store each image of a request, or raise `ValueError` with the reason why one cannot be shown."""
    for number, part in enumerate(_image_parts(request), 1):
        try:
            part._reference = await images.add(part.take_base64())
        except BadImage as error:
            raise ValueError(f"its image number {number} {error}") from None


def data_url(url: str) -> str:
    if not url.startswith("data:"):
        raise BadImage(f"{NOT_FETCHED}, as a data URL")
    return url


def joined(texts: Iterable[str], separator: str) -> str:
    """Join the texts of parts. An image gets no separator, and two texts never make up a reference between them."""
    pieces = [piece for text in texts for piece in split_at_images(text) or [text]]
    content = ""
    for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str)):
        own = [piece.text if isinstance(piece, ImageRef) else piece for piece in run]
        content += without_images(separator.join(own)) if is_text else "".join(own)
    return content


def _image_parts(value: Any) -> Iterator[ImagePart]:
    if isinstance(value, ImagePart):
        yield value
    elif isinstance(value, BaseModel | list):
        for item in vars(value).values() if isinstance(value, BaseModel) else value:
            yield from _image_parts(item)
