"""These functions put the images of a row's column into its prompt, and refuse an image that has no place."""

from collections.abc import Sequence
from typing import Any

from stages.chat import Response
from stages.data.images import MARKER, RowWithImages, require_markers, with_images_placed
from stages.data.messages import TEMPLATED, Content, as_messages
from stages.data.rows import BadRow
from stages.images.references import ImageRef, has_images, images_in


def as_dialogue(prompt: Content, row: dict[str, Any]) -> Content:
    """Return the prompt of a file with images as messages, since only the chat template can place an image."""
    if isinstance(prompt, str) and TEMPLATED.match(prompt):
        if isinstance(row, RowWithImages):
            raise BadRow("it has images, and its prompt is already in a chat template. Give plain text or messages")
        return prompt
    messages, listed = as_messages(prompt), listed_images(row)
    if listed and not any(message["role"] == "user" for message in messages):
        messages = [*messages, {"role": "user", "content": ""}]
    return messages or prompt


def with_images(prompt: Content, row: dict[str, Any]) -> Content:
    """Return the prompt with the column's images at its markers, or else before the user's first text."""
    waiting = listed_images(row)
    counts = [message["content"].count(MARKER) for message in as_messages(prompt)]
    if any(counts) and not waiting:
        raise BadRow(
            f"it has a place for an image, as {MARKER} or as a part, and no image (data.image_key names their column. "
            f'If {MARKER} is meant as text, set data.image_key="")'
        )
    if not waiting or (not any(counts) and set(waiting) <= set(images_in(prompt))):  # as by `{row.image}`
        return prompt
    messages = list(as_messages(prompt))
    if not any(counts):
        counts[[message["role"] for message in messages].index("user")] = len(waiting)
    require_markers(sum(counts), len(waiting))
    for at, count in enumerate(counts):
        own, waiting = waiting[:count], waiting[count:]
        if own:
            messages[at] = messages[at] | {"content": with_images_placed(messages[at]["content"], own)}
    return messages


def listed_images(row: dict[str, Any]) -> list[ImageRef]:
    return row.listed if isinstance(row, RowWithImages) else []


def require_own_images(prompt: Content, responses: Sequence[Response], row: dict[str, Any]) -> None:
    """Refuse an image in a turn of the assistant, and a text that only looks like a reference."""
    own = row.images if isinstance(row, RowWithImages) else set()
    for image in images_in([prompt, responses]):
        if image not in own:
            raise BadRow(f"it has the text {image.text}, by which a run names one of its images/. Give the image")
    if own and has_images([responses, [one for one in as_messages(prompt) if one["role"] == "assistant"]]):
        raise BadRow("it has an image in a turn of the assistant, which writes only text")
