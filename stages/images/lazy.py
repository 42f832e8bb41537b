"""A `LazyImage` is a PIL image that costs nothing until its pixels are read. Only this module needs Pillow to load."""

from functools import lru_cache
from typing import Any

from PIL import Image

from stages.images.references import ImageRef
from stages.images.store import ImageStore

DECODED_KEPT = 16  # the samples of a group come one after another
_decoded = lru_cache(DECODED_KEPT)(ImageStore.open)


class LazyImage(Image.Image):
    """Each has its own copy of the pixels, so what a reward draws on one does not reach the next sample."""

    def __init__(self, store: ImageStore, image: ImageRef) -> None:
        super().__init__()
        self._store, self._digest = store, image.digest
        self._mode, self._size = "RGB", (image.width, image.height)

    @property
    def im(self) -> Any:
        if self._im is None:
            self._im = _decoded(self._store, self._digest).im.copy()
        return self._im

    @im.setter
    def im(self, pixels: Any) -> None:
        self._im = pixels

    def load(self) -> Any:
        self._im = self.im
        return super().load()

    def __eq__(self, other: object) -> bool:
        """Compare the pixels. Pillow would take images of two classes for different ones."""
        return isinstance(other, Image.Image) and self.copy() == other.copy()

    def __reduce__(self) -> Any:
        return Image.Image, (), self.__getstate__()

    def __repr__(self) -> str:
        """Return a text with no address in it, since an extra that holds it is stored."""
        return f"<image of {self.width}x{self.height} pixels>"
