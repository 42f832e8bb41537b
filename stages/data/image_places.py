"""These functions put the images of a row's column into its prompt, and refuse an image that has no place."""

from collections.abc import Sequence
from typing import Any

from stages.chat import Response
from stages.data.images import MARKER, RowWithImages, require_markers, with_images_placed
from stages.data.messages import TEMPLATED, Content, as_messages
from stages.data.rows import BadRow
from stages.images.references import has_images, images_in


def with_images(prompt: Content, row: dict[str, Any]) -> Content:
    """Return the prompt of a row in a file with images. It is messages, since the chat template places an image."""
    if isinstance(prompt, str) and TEMPLATED.match(prompt):
        if isinstance(row, RowWithImages):
            raise BadRow("it has images, and its prompt is already in a chat template. Give plain text or messages")
        return prompt
    messages, waiting = list(as_messages(prompt)), list(row.listed) if isinstance(row, RowWithImages) else []
    counts = [message["content"].count(MARKER) for message in messages]
    if waiting and not any(counts):
        asked = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        if asked is None:
            asked = len(messages)
            messages.append({"role": "user", "content": ""})
        counts = [len(waiting) if at == asked else 0 for at in range(len(messages))]
    require_markers(sum(counts), len(waiting))
    for at, count in enumerate(counts):
        own, waiting = waiting[:count], waiting[count:]
        if own:
            messages[at] = messages[at] | {"content": with_images_placed(messages[at]["content"], own)}
    return messages or prompt


def require_own_images(prompt: Content, responses: Sequence[Response], row: dict[str, Any]) -> None:
    """Refuse an image in a turn of the assistant, and a text that only looks like a reference."""
    own = row.images if isinstance(row, RowWithImages) else set()
    for image in images_in([prompt, responses]):
        if image not in own:
            raise BadRow(f"it has the text {image.text}, by which a run names one of its images/. Give the image")
    if own and has_images([responses, [one for one in as_messages(prompt) if one["role"] == "assistant"]]):
        raise BadRow("it has an image in a turn of the assistant, which writes only text")
