"""These functions turn references back into images, for users' code and for other programs."""

from functools import cache
from typing import Any

from stages.images.files import as_data_url, as_png
from stages.images.references import REFERENCE, ImageRef, content_parts, has_images
from stages.images.store import ImageStore


def with_pil_images(value: Any, store: ImageStore) -> Any:
    """Return a row or messages as TRL gives them: a column has PIL images, and a message has parts that hold them."""
    opened = cache(store.open)

    def restored(item: Any) -> Any:
        if not has_images(item):
            return item
        if isinstance(item, str):
            whole = REFERENCE.fullmatch(item)
            return opened(whole[1]) if whole else item
        if not isinstance(item, dict):
            return list(map(restored, item))
        if "role" in item and isinstance(item.get("content"), str):
            return item | {"content": content_parts(item["content"], image_part)}
        whole = REFERENCE.fullmatch(str(item.get("text")))
        if whole and item.get("type") == "text":  # in another column than the prompt's, a part that held an image
            return image_part(ImageRef.of(whole))
        return {name: restored(inner) for name, inner in item.items()}

    def image_part(image: ImageRef) -> dict[str, Any]:
        return {"type": "image", "image": opened(image.digest)}

    return restored(value)


def image_url(digest: str, store: ImageStore) -> str:
    """Return a data URL of the image as the model gets it, so that no other program decodes it in another way."""
    return as_data_url(as_png(store.open(digest)))


def with_image_urls(messages: list[dict[str, Any]], store: ImageStore) -> list[dict[str, Any]]:
    """Return messages as OpenAI's API takes them."""

    def image_part(image: ImageRef) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": image_url(image.digest, store)}}

    return [
        message | {"content": content_parts(message["content"], image_part)}
        if has_images(message["content"])
        else message
        for message in messages
    ]
