"""These functions take the references out of messages and rows, where they must not stand for images."""

from collections.abc import Sequence
from typing import Any

from conf.redaction import map_texts
from stages.images.references import has_images, without_images


def as_text_alone(value: Any) -> Any:
    """Return a text, a row or messages with `UNSEEN` in the place of each image."""
    return map_texts(without_images, value) if has_images(value) else value


def with_given_images(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keep only the images that the policy was given. It can spell a reference in a call, by JSON's escapes."""
    kept = []
    for message in messages:
        is_given = message.get("role") != "assistant" and has_images(message.get("content"))
        kept.append(as_text_alone(message) | {"content": message["content"]} if is_given else as_text_alone(message))
    return kept
