"""`RowImages` turns the references in a row back into images, from the files that the driver has sent."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conf.redaction import map_texts
from stages.images.files import as_data_url, pillow
from stages.images.for_users import with_pil_images
from stages.images.references import ImageRef, content_parts, has_images, without_images
from stages.images.store import ImageStore


@dataclass(frozen=True)
class RowImages(ImageStore):
    """It has no folder, since a node that runs only rollouts need not have the run directory."""

    folder: Path = Path()
    files: dict[str, bytes] = field(default_factory=dict)  # by digest

    def read(self, digest: str) -> bytes:
        return self.files[digest]

    def for_an_environment(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row as TRL gives it, with PIL images."""
        if not self.files:
            return row
        return dict(map_texts(without_images, with_pil_images(_with_messages(row), self)))

    def for_an_agent(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row with PIL images in its columns, and with a prompt that OpenAI's client can send."""
        if not (self.files and has_images(row["prompt"])):
            return self.for_an_environment(row)
        messages = list(map(dict, _with_messages(row)["prompt"]))
        for message in messages:
            if has_images(message["content"]):
                message["content"] = content_parts(message["content"], self._url_part)
        return self.for_an_environment(row | {"prompt": messages})

    def _url_part(self, image: ImageRef) -> dict[str, Any]:
        """Return a part with the file as it is, so that the endpoint finds the same hash and stores nothing new."""
        content = self.read(image.digest)
        with pillow().Image.open(io.BytesIO(content)) as opened:
            return {"type": "image_url", "image_url": {"url": as_data_url(content, opened.get_format_mimetype())}}


def _with_messages(row: dict[str, Any]) -> dict[str, Any]:
    """Return the row with messages for a prompt that is a text with images, since only a message has parts."""
    is_a_text = isinstance(row["prompt"], str) and has_images(row["prompt"])
    return row | {"prompt": [{"role": "user", "content": row["prompt"]}]} if is_a_text else row
