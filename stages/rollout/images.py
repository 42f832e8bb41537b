"""`RolloutImages` moves one rollout's images between the run's store and the user's code, on whichever node."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from stages.images.files import BadImage, digest_of, from_base64
from stages.images.references import ImageRef, images_in
from stages.images.store import ImageStore
from stages.rollout import encoding

NO_IMAGES = "cannot be shown: a model of this run is a text model, or one whose engine takes no images"


class RolloutImages:
    """`store` is None in a run without images. All decoding is in threads, since other rollouts share the loop."""

    def __init__(self, store: ImageStore | None, with_chat: Callable[..., Awaitable[Any]]) -> None:
        self.store, self._with_chat = store, with_chat
        self._known: dict[str, ImageRef] = {}  # by digest. An agent sends each image again with every request

    async def add(self, encoded: str) -> str:
        """Store an image that is given in base64, and return its reference. Raise `BadImage` if it cannot be shown."""
        image = await asyncio.to_thread(self._stored, encoded)
        if image.digest not in self._known:
            await self._with_chat(encoding.require_image, image)
            self._known[image.digest] = image
        return image.text

    async def files_of(self, row: dict[str, Any]) -> dict[str, bytes]:
        """Return the file of each image in a row, by its digest."""
        if not self.store:
            return {}
        digests = {image.digest for image in images_in(row)}
        return {digest: await asyncio.to_thread(self.store.read, digest) for digest in digests}

    def _stored(self, encoded: str) -> ImageRef:
        if not self.store:
            raise BadImage(NO_IMAGES)
        content = from_base64(encoded)
        return self._known.get(digest_of(content)) or self.store.add(content)
