"""This module decodes an image's file with Pillow, and takes the bytes out of a data URL or a PIL image."""

import base64
import binascii
import hashlib
import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from conf.errors import Refusal
from stages.images.references import ImageRef

MAX_PIXELS = 2**27  # above a photograph of 108 megapixels
MAX_FILE_BYTES = 2**27
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
ORIENTATION, TURNED = 0x0112, (5, 6, 7, 8)  # the EXIF tag, and its values that swap width and height
TOO_MANY_PIXELS = f"has more than {MAX_PIXELS:,} pixels, which is the limit"
TOO_MANY_BYTES = f"has more than {MAX_FILE_BYTES:,} bytes, which is the limit"


class BadImage(ValueError):
    """An image cannot be used. The message goes on from the image's name, as in "is damaged"."""


def pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise Refusal("Images need Pillow. Install it: pip install 'rota-rlhf[images]'") from None
    return PIL


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def examined(content: bytes) -> ImageRef:
    """Return the reference of an image's file, once it has proved whole."""
    with _opened(content) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        image.load()
        if image.format == "TIFF":  # Pillow has turned it while loading
            return ImageRef(digest_of(content), *image.size)
        is_turned = image.getexif().get(ORIENTATION) in TURNED
    return ImageRef(digest_of(content), *((height, width) if is_turned else (width, height)))


def decoded(content: bytes) -> Any:
    """Return the PIL image in RGB, as a viewer shows it: upright, and on white where it is transparent."""
    library = pillow()
    with _opened(content) as stored:
        image = library.ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # `convert` would clip it at 255
            image = image.convert("I").point(lambda value: value / 256)
        if image.has_transparency_data:
            image = library.Image.alpha_composite(library.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def is_pil_image(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def as_png(image: Any) -> bytes:
    """Return a PIL image as a PNG file, upright."""
    upright, file = pillow().ImageOps.exif_transpose(image), io.BytesIO()
    if upright.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        upright = upright.convert("RGB")
    upright.save(file, "PNG", compress_level=1)
    return file.getvalue()


def as_data_url(content: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def from_base64(text: str) -> bytes:
    """Return the bytes of a data URL, or of bare base64."""
    if text.startswith("data:"):
        header, _, text = text.partition(",")
        if not header.endswith(";base64"):
            raise BadImage("is a data URL that is not in base64")
    try:
        return base64.b64decode(text)
    except (binascii.Error, ValueError):
        raise BadImage("is damaged: its base64 cannot be decoded") from None


@contextmanager
def _opened(content: bytes) -> Iterator[Any]:
    """Read the header alone, and refuse by it what should not be decoded."""
    library = pillow()
    if len(content) > MAX_FILE_BYTES:
        raise BadImage(TOO_MANY_BYTES)
    warnings.filterwarnings("ignore", category=library.Image.DecompressionBombWarning)
    try:
        with library.Image.open(io.BytesIO(content), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadImage(TOO_MANY_PIXELS)
            if getattr(image, "is_animated", False) and image.format != "MPO":  # a phone adds a preview or a depth map
                raise BadImage("has several frames or pages, and Rota takes still images")
            if image.mode in ("I", "F"):
                raise BadImage("has pixels of 32 bits, whose range is not known. Save it with 8 or 16")
            yield image
    except BadImage:
        raise
    except library.Image.DecompressionBombError:
        raise BadImage(TOO_MANY_PIXELS) from None
    except library.UnidentifiedImageError:
        raise BadImage(f"is damaged, or in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # each decoder has errors of its own
        raise BadImage(f"is damaged ({error})") from None
