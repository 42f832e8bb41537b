"""This module finds the texts and the images in what a tool or an environment returns."""

import base64
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from stages.images.files import BadImage, as_png, examined, from_base64, is_pil_image, pillow
from stages.images.parts import ENCODED_IMAGE, IMAGE_PARTS, SOURCES

UNSHOWN = "[an image]"
DEEPEST = 4  # the levels of lists and dicts in which images are looked for
MOST_IMAGE_BYTES = 2**26  # of one result, whose reply has a limit
Reply = str | list[str | dict[str, str]]  # a result for the driver: a text, or texts and {"image": its file in base64}


class Picture(NamedTuple):
    source: Any
    name: str = UNSHOWN  # what the policy reads in a run without images

    @classmethod
    def of_base64(cls, encoded: str, name: str) -> "Picture":
        return cls(f"data:image/any;base64,{encoded}", name)  # Pillow finds the format


def as_reply(result: Any, takes_images: bool, shown: Callable[[str], str]) -> Reply:
    """Return a result for the driver, with `shown` of each stretch of its text."""
    pieces = list(_pieces(result, takes_images))
    if not (takes_images and any(isinstance(piece, Picture) for piece in pieces)):
        return shown(_written(pieces))
    reply: list[str | dict[str, str]] = []
    size = 0
    for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str)):
        if is_text:
            reply.append(shown("".join(map(str, run))))
            continue
        for content in map(_file_of, run):
            size += len(content)
            if size > MOST_IMAGE_BYTES:
                raise ValueError(f"The result's images have over {MOST_IMAGE_BYTES:,} bytes, which is the limit.")
            reply.append({"image": base64.b64encode(content).decode()})
    return reply


def in_lines(pieces: list[str | Picture]) -> str | list[str | Picture]:
    """Return the result that has each of an MCP tool's texts and images on a line of its own."""
    lines = [part for piece in pieces for part in ("\n", piece)][1:]
    return lines if any(isinstance(piece, Picture) for piece in pieces) else "".join(map(str, lines))


def as_text(result: Any) -> str:
    """Return a result with a word for each image."""
    return _written(_pieces(result, takes_images=False))


def _written(pieces: Iterable[str | Picture]) -> str:
    return "".join(piece if isinstance(piece, str) else piece.name for piece in pieces)


def _pieces(result: Any, takes_images: bool) -> Iterator[str | Picture]:
    """Yield a result's texts and images in their order. A structure follows the images that were inside it."""
    if type(result).__name__ == "ToolResponse" and hasattr(result, "image"):  # verl's, which shows the images first
        if getattr(result, "video", None):
            raise ValueError("The result has a video, and Rota takes still images.")
        yield from map(Picture, result.image or ())
        yield result.text or ""
        return
    items = result if isinstance(result, list | tuple) else [result]
    parts = [_as_part(item, takes_images) for item in items]
    has_image = any(isinstance(part, Picture) and not _is_a_name(_source_of(part)) for part in parts)
    is_a_message = isinstance(result, list) and bool(result) and not any(isinstance(item, str) for item in result)
    if all(part is not None for part in parts) and (has_image or is_a_message):
        yield from filter(None, parts)
        return
    found: list[Picture] = []
    rest = _without_pictures(result, found, takes_images, DEEPEST)
    if takes_images:
        yield from found
    yield str(rest if found else result)


def _as_part(item: Any, takes_images: bool) -> str | Picture | None:
    """Return the text or the image that `item` is, or None if it is neither."""
    if isinstance(item, str | Picture):
        return item
    is_a_frame = isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.shape[2:] in ((3,), (4,))
    if is_pil_image(item) or (is_a_frame and takes_images):
        return Picture(item)
    fields = vars(item) if type(item).__name__ in ("TextContent", "ImageContent") else item  # MCP's
    if not (isinstance(fields, dict) and isinstance(fields.get("type"), str)):
        return None
    if fields["type"] in ("text", "input_text") and "text" in fields:
        return str(fields["text"])
    return Picture(fields) if fields["type"] in IMAGE_PARTS and not fields.keys().isdisjoint(SOURCES) else None


def _without_pictures(value: Any, found: list[Picture], takes_images: bool, depth: int) -> Any:
    """Return `value` with a word for each image in it, and add those images to `found`."""
    picture = _as_part(value, takes_images)
    # A search result may describe an image by its address, and is then data like any other.
    if isinstance(picture, Picture) and not _is_a_name(_source_of(picture)):
        found.append(picture)
        return picture.name
    if depth and isinstance(value, dict):
        return {key: _without_pictures(item, found, takes_images, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_without_pictures(item, found, takes_images, depth - 1) for item in value]
    return value


def _source_of(picture: Picture) -> Any:
    source = picture.source
    while isinstance(source, dict):
        source = next((source[key] for key in SOURCES if source.get(key) is not None), None)
    return source


def _is_a_name(source: Any) -> bool:
    return isinstance(source, str) and not ENCODED_IMAGE.match(source)


def _file_of(picture: Any) -> bytes:
    """Return the file of a `Picture`. No path or address is followed, since the policy may have chosen it."""
    source = _source_of(picture)
    try:
        if isinstance(source, np.ndarray):
            source = pillow().Image.fromarray(source)
        if is_pil_image(source):
            source = as_png(source)
        elif isinstance(source, str) and not _is_a_name(source):
            source = from_base64(source)
        if not isinstance(source, bytes):
            raise BadImage("is no PIL image, file's bytes, data URL or base64. Rota follows no path or address")
        examined(source)
    except BadImage as error:
        raise ValueError(f"The result's image {error}.") from None
    return source
