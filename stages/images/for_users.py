"""These functions turn references back into images, for users' code and for other programs."""

import io
import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

from stages.images.files import as_data_url, as_png, decoded, pillow
from stages.images.references import REFERENCE, UNSEEN, ImageRef, content_parts, has_images
from stages.images.store import ImageStore

DATA_URL = re.compile(r"data:image\\*/[\w.+-]+;base64,[\w+/=\\.]*")  # also as JSON escapes it, or an error shortens it
LARGE_PNG = 4 * 2**20  # bytes. Endpoints refuse an image from about 5 MB on
URLS_KEPT = 16


def with_pil_images(value: Any, store: ImageStore) -> Any:
    """Return a row or messages as TRL gives them: a column has PIL images, and a message has parts that hold them."""
    opened = cache(store.open)
    return _restored(value, lambda image: opened(image.digest), _pil_part)


def with_lazy_images(value: Any, store: ImageStore) -> Any:
    """Return `with_pil_images` with images that are decoded only once their pixels are read."""
    if not has_images(value):
        return value
    pillow()
    from stages.images.lazy import LazyImage

    return _restored(value, partial(LazyImage, store), _pil_part)


def with_data_urls(value: Any, store: ImageStore) -> Any:
    """Return a row or messages for JSON: a column has data URLs, and a message has OpenAI's parts that hold them."""
    return _restored(value, lambda image: image_url(image.digest, store), _url_part)


def with_image_urls(messages: list[dict[str, Any]], store: ImageStore) -> list[dict[str, Any]]:
    """Return messages as OpenAI's API takes them."""
    return list(with_data_urls(messages, store))


@lru_cache(URLS_KEPT)
def image_url(digest: str, store: ImageStore) -> str:
    """Return a data URL of the image as the model gets it, so that no other program decodes it in another way."""
    content = store.read(digest)
    image = decoded(content)
    with pillow().Image.open(io.BytesIO(content)) as stored:
        kind = stored.format
        has_notes = stored.getexif() or "xmp" in stored.info  # which may turn it, or say where it was taken
        if kind in ("JPEG", "PNG") and stored.mode == "RGB" and not (has_notes or stored.has_transparency_data):
            return as_data_url(content, f"image/{kind.lower()}")
    image.info.clear()
    png = as_png(image)
    if len(png) <= LARGE_PNG or kind not in ("JPEG", "MPO"):
        return as_data_url(png)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=95)
    return as_data_url(file.getvalue(), "image/jpeg")


def without_data_urls(text: str) -> str:
    """Return the text with `UNSEEN` for each image's data URL, since an error may quote a request."""
    return DATA_URL.sub(UNSEEN, text)


def _restored(value: Any, image_of: Callable[[ImageRef], Any], part_of: Callable[[Any], dict[str, Any]]) -> Any:
    def parts(text: str) -> list[dict[str, Any]]:
        return content_parts(text, lambda image: part_of(image_of(image)))

    def restored(item: Any) -> Any:
        if not has_images(item):
            return item
        if isinstance(item, str):
            whole = REFERENCE.fullmatch(item)
            return image_of(ImageRef.of(whole)) if whole else parts(item)
        if not isinstance(item, dict):
            return list(map(restored, item))
        if "role" in item and isinstance(item.get("content"), str):
            return item | {"content": parts(item["content"])}
        if item.get("type") == "text" and REFERENCE.fullmatch(str(item.get("text"))):
            return parts(item["text"])[0]  # in another column than the prompt's, a part that held an image
        return {name: restored(inner) for name, inner in item.items()}

    return restored(value)


def _pil_part(image: Any) -> dict[str, Any]:
    return {"type": "image", "image": image}


def _url_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}
