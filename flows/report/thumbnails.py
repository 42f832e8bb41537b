"""This module makes small JPEGs of a run's images, for the viewer and for `report.html`."""

import io
from functools import lru_cache

from conf.errors import Refusal
from flows.store.directory import DIGEST
from stages.images.files import BadImage, as_data_url
from stages.images.references import ImageRef
from stages.images.store import ImageStore

EDGES = {"small": 160, "medium": 640, "large": 2048}  # the longest, in pixels
MOST_EMBEDDED = 128
THUMBNAILS_KEPT = 256


def fitted(width: int, height: int, edge: int) -> tuple[int, int]:
    scale = min(edge / max(width, height), 1)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def thumbnail(store: ImageStore, digest: str, edge: int) -> bytes | None:
    """Return a JPEG, or None if the file is missing or damaged, or Pillow is not installed."""
    try:
        return _jpeg(store, digest, edge) if DIGEST.fullmatch(digest) and (store.folder / digest).is_file() else None
    except (OSError, BadImage, Refusal):
        return None


@lru_cache(THUMBNAILS_KEPT)
def _jpeg(store: ImageStore, digest: str, edge: int) -> bytes:
    image, file = store.open(digest), io.BytesIO()
    small = image.resize(fitted(image.width, image.height, edge), reducing_gap=2)
    small.info.clear()  # a report is passed on, and a file's comment would go with it
    small.save(file, "JPEG", quality=85, subsampling=0)
    return file.getvalue()


class Embedded:
    """`Embedded` holds a report's thumbnails as rules of its style sheet, so each is there once."""

    most = MOST_EMBEDDED

    def __init__(self, store: ImageStore) -> None:
        self._store = store
        self._rules: dict[str, str] = {}
        self.is_full = False  # whether an image was left out for lack of room

    @property
    def rules(self) -> str:
        return "".join(self._rules.values())

    def add(self, image: ImageRef) -> bool:
        """Return whether the class `image-DIGEST` shows the image."""
        if image.digest in self._rules:
            return True
        if len(self._rules) == self.most:
            self.is_full = True
            return False
        content = thumbnail(self._store, image.digest, EDGES["small"])
        if content:
            width, height = fitted(image.width, image.height, EDGES["small"])
            picture = f"background-image: url({as_data_url(content, 'image/jpeg')})"
            self._rules[image.digest] = f".image-{image.digest} {{ width: {width}px; height: {height}px; {picture} }}\n"
        return bool(content)
