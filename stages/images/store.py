"""An `ImageStore` is a folder with each image's file under its hash. A run has one, which all its processes read."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf.schema import Config
from stages.images.files import decoded, digest_of, examined
from stages.images.references import ImageRef

IMAGES, IMAGE_FEATURES = "images", "image_features"  # in the run directory


@dataclass(frozen=True)
class ImageStore:
    folder: Path

    @classmethod
    def of_run(cls, config: Config) -> "ImageStore":
        return cls(Path(config.runtime.output_dir or "", IMAGES))

    def __contains__(self, digest: str) -> bool:
        return os.path.lexists(self.folder / digest)

    def add(self, content: bytes) -> ImageRef:
        """Check and keep an image's file. It is on the disk before a journal record can name it."""
        image = examined(content)
        if image.digest not in self:
            self._write(image.digest, content)
        return image

    def copy_from(self, other: "ImageStore", digest: str) -> None:
        if digest not in self:
            self._write(digest, other.read(digest))

    def read(self, digest: str) -> bytes:
        file = self.folder / digest
        content = file.read_bytes()
        if digest_of(content) == digest:
            return content
        if file.is_symlink():
            raise OSError(f"The image '{file.readlink()}' has changed since the run has read its data.")
        raise OSError(f"The image '{file}' is damaged. Remove it, and a resume copies it from the data again.")

    def open(self, digest: str) -> Any:
        """Return the PIL image, as a model gets it."""
        return decoded(self.read(digest))

    def _write(self, digest: str, content: bytes) -> None:
        self.folder.mkdir(exist_ok=True)
        temporary = self.folder / f"{digest}.{secrets.token_hex(8)}.partial"
        try:
            with open(temporary, "xb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            temporary.replace(self.folder / digest)
        finally:
            temporary.unlink(missing_ok=True)
        folder = os.open(self.folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
