"""A file's checksum, as manifests hold it."""

import hashlib
from pathlib import Path


def digest(file: Path) -> str | None:
    """Return a file's SHA-256, as manifests hold it, or None if there is no such file."""
    if not file.is_file():
        return None
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
