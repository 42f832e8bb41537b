"""An `ImageRef` stands for an image inside a text, so a message's content is a string with or without images.

The reference has the hash of the image's file, and so does every key or fingerprint that is made of that text.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

OPENING = "<image:"
REFERENCE = re.compile(rf"{OPENING}([0-9a-f]{{32}}):([1-9][0-9]{{0,8}})x([1-9][0-9]{{0,8}})>")
UNSEEN = "[image]"  # what a reader of text alone gets in an image's place


class ImageRef(NamedTuple):
    digest: str  # the first 128 bits of its file's SHA-256
    width: int  # after its EXIF rotation
    height: int

    @property
    def text(self) -> str:
        return f"{OPENING}{self.digest}:{self.width}x{self.height}>"

    @classmethod
    def of(cls, match: re.Match[str]) -> "ImageRef":
        return cls(match[1], int(match[2]), int(match[3]))


def split_at_images(text: str) -> list[str | ImageRef]:
    """Return the text's images, and the stretches around them that are not empty."""
    pieces: list[str | ImageRef] = []
    done = 0
    for match in REFERENCE.finditer(text):
        pieces += [text[done : match.start()], ImageRef.of(match)]
        done = match.end()
    return [piece for piece in (*pieces, text[done:]) if piece]


def images_in(value: Any) -> Iterator[ImageRef]:
    """Yield the images of a text, or of all the texts in nested lists and dicts, in their order."""
    if isinstance(value, str):
        if OPENING in value:
            yield from map(ImageRef.of, REFERENCE.finditer(value))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from images_in(item)


def has_images(value: Any) -> bool:
    return any(images_in(value))


def without_images(text: str) -> str:
    """Return the text with `UNSEEN` for each reference. Text from a model or a tool passes here, and so forges none."""
    return REFERENCE.sub(UNSEEN, text) if OPENING in text else text


def content_parts(text: str, image_part: Callable[[ImageRef], dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a message's content as a list of parts, with `image_part` of each image."""
    pieces = split_at_images(text) or [text]
    return [{"type": "text", "text": piece} if isinstance(piece, str) else image_part(piece) for piece in pieces]
