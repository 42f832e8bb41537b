"""`ImageReader` finds a row's images in any layout, checks them, and leaves a reference in the place of each."""

import os
import re
import stat
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from conf.errors import Refusal
from conf.schema.data import DataConfig
from stages.chat import parsed_literal
from stages.data.arrow import Binary
from stages.data.rows import BadRow, Origin, Rows, folded
from stages.images.files import MAX_FILE_BYTES, TOO_MANY_BYTES, BadImage, examined, from_base64
from stages.images.parts import ENCODED_IMAGE, IMAGE_PARTS, SOURCES
from stages.images.references import ImageRef
from stages.images.store import ImageStore
from stages.scratch import Scratch

IMAGE_COLUMNS = ("image", "images")
MARKER = "<image>"  # in a text, the place of the next image of the row's column
DESCRIPTIONS = ("type", "detail", "media_type", "index")  # the keys of an image's object beside `SOURCES`
IMAGE_FILE = re.compile(r"\S+\.(jpe?g|png|webp|gif|bmp|tiff?|avif)", re.IGNORECASE)
MAX_IMAGES = 256  # of one row
ROWS_AT_ONCE, THREADS, FETCH_TIMEOUT_S = 16, 8, 60


class RowWithImages(dict[str, Any]):
    """A `RowWithImages` has references in the place of its images."""

    images: set[ImageRef]  # all of them
    listed: list[ImageRef]  # those of its column, which are yet to be placed in the prompt


class ImageReader:
    """`staged` has a link to each file and a copy of each embedded image, so the driver's memory holds none."""

    def __init__(self, settings: DataConfig, scratch_dir: str | None) -> None:
        self._settings, self._scratch_dir = settings, scratch_dir

    @cached_property
    def staged(self) -> ImageStore:
        scratch = Scratch(self._scratch_dir)
        weakref.finalize(self, scratch.close)
        return ImageStore(scratch.path)

    def staged_bytes(self) -> int:
        with os.scandir(self.staged.folder) as files:
            return sum(file.stat().st_size for file in files)

    def read(self, rows: Rows, origin: Origin) -> Rows:
        """Yield each of `tidy_rows`. One that has images becomes a `RowWithImages`, or a `BadRow`."""
        with ThreadPoolExecutor(THREADS) as threads:
            for number, (line, row) in enumerate(rows):
                if not number and isinstance(row, dict):
                    self._note_other_columns(row, origin)
                if not self._has_images(row):
                    yield line, row
                    continue
                assert self.staged  # made here, and not by two threads at once
                lines, block = zip((line, row), *islice(rows, ROWS_AT_ONCE - 1), strict=True)
                yield from zip(lines, threads.map(partial(self._row_or_fault, origin), block), strict=True)

    def _columns(self, row: dict[str, Any]) -> list[str]:
        """Return the row's filled columns of images: that of `data.image_key`, or else the usual ones."""
        names = _image_columns(tuple(row), self._settings.image_key)
        return [name for name in names if row[name] and row[name] == row[name]]  # not NaN

    def _has_images(self, row: Any) -> bool:
        return isinstance(row, dict) and bool(self._columns(row) or any(_with_own_images(row)))

    def _note_other_columns(self, row: dict[str, Any], origin: Origin) -> None:
        for name, value in row.items() if self._settings.image_key is None and not self._has_images(row) else ():
            first = value[0] if isinstance(value, list) and value else value
            is_named = isinstance(first, str) and (ENCODED_IMAGE.match(first) or IMAGE_FILE.fullmatch(first))
            if is_named or (isinstance(first, dict) and first.keys() == {"bytes", "path"}):
                origin.notes.append(f"{origin.name}: if the model should see {name!r}, set data.image_key={name}.")

    def _row_or_fault(self, origin: Origin, row: Any) -> Any:
        try:
            return self._with_references(row, origin) if self._has_images(row) else row
        except BadRow as error:
            return error

    def _with_references(self, given: dict[str, Any], origin: Origin) -> RowWithImages:
        row = RowWithImages(given)
        row.images, row.listed = set(), []

        def take(values: Any, place: str) -> list[ImageRef]:
            values = parsed_literal(values) if type(values) is str and values.startswith("[") else values  # a cell
            values = [value for value in (values if isinstance(values, list) else [values]) if value is not None]
            if len(values) + len(row.images) > MAX_IMAGES:
                raise BadRow(f"it has more than {MAX_IMAGES} images, which is the limit")
            images = [self._staged_image(value, place, origin) for value in values]
            row.images.update(images)
            return images

        columns = self._columns(given)
        if len(columns) > 1:
            raise BadRow(f"it has both {columns[0]!r} and {columns[1]!r} (data.image_key decides)")
        if columns and (key := self._settings.image_key) and folded(columns[0]) != folded(key):
            raise BadRow(f"it has no column {key!r} (data.image_key), but it has {columns[0]!r}")
        for name in columns:
            row.listed = take(given[name], name)
            texts = [image.text for image in row.listed]
            row[name] = texts if isinstance(given[name], list) or len(texts) != 1 else texts[0]
        for name, message in _with_own_images(given):  # each message is this row's own, so it is changed in place
            for part in filter(_holds_an_image, _parts(message)):
                (image,) = take(part, name)
                part.clear()
                part |= {"type": "text", "text": image.text}
            if images := take(message.pop("images", None), name):
                parts = _parts(message) or [message.get("content") or message.pop("value", None) or ""]
                message["content"] = with_images_placed("".join(map(_text_of, parts)), images)
        return row

    def _staged_image(self, value: Any, column: str, origin: Origin) -> ImageRef:
        source = _source(value, column)
        name, file = f"in {column!r}", None
        try:
            if isinstance(source, bytes):
                content = source
            elif source.startswith("data:") or ENCODED_IMAGE.match(source):
                content = from_base64(source)
            elif re.match(r"(?!file:)\w+://", source):
                name = repr(source.partition("?")[0][:200])  # a signed address has its secret in the query
                content = self._fetched(source)
            else:
                file = _file_of(source, origin)
                name = repr(str(file)[:200])
                content = _file_content(file)
            image = examined(content)
        except BadImage as error:
            raise BadRow(f"its image {name} {error}") from None
        self._stage(image, content, file)
        return image

    def _stage(self, image: ImageRef, content: bytes, file: Path | None) -> None:
        place = self.staged.folder / image.digest
        try:
            with suppress(FileExistsError):
                if file:
                    place.symlink_to(file)
                else:
                    with open(place, "xb") as stream:
                        stream.write(content)
        except OSError as error:
            cause = f"Images cannot be kept in '{self.staged.folder.parent}': {error.strerror}."
            raise Refusal(f"{cause} Set runtime.scratch_dir to a larger disk.") from error

    def _fetched(self, url: str) -> bytes:
        if not url.lower().startswith(("http:", "https:")):
            raise BadImage("is an address that Rota cannot read. Copy or mount the images, and name their files")
        if not self._settings.fetch_images:
            raise BadImage("is an address, which Rota fetches only with data.fetch_images=true")
        import httpx

        content = bytearray()
        try:
            with httpx.stream("GET", url, timeout=FETCH_TIMEOUT_S, follow_redirects=True) as response:
                if response.is_error:
                    raise BadImage(f"cannot be fetched (HTTP {response.status_code})")
                for block in response.iter_bytes():
                    content += block
                    if len(content) > MAX_FILE_BYTES:
                        raise BadImage(TOO_MANY_BYTES)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise BadImage(f"cannot be fetched ({type(error).__name__})") from None
        return bytes(content)


def with_images_placed(text: str, images: list[ImageRef]) -> str:
    """Return the text with the images at its markers. Without markers they come before the text, as in TRL."""
    first, *rests = text.split(MARKER)
    if not rests:
        return "".join(image.text for image in images) + text
    require_markers(len(rests), len(images))
    return first + "".join(image.text + rest for image, rest in zip(images, rests, strict=True))


def require_markers(markers: int, images: int) -> None:
    if markers != images:
        raise BadRow(f"it has {markers} place(s) for an image, as {MARKER} or as a part, and {images} image(s)")


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type") in IMAGE_PARTS or any(part.get(key) for key in IMAGE_PARTS)  # Qwen's parts have no type


@lru_cache(maxsize=256)
def _image_columns(columns: tuple[str, ...], key: str | None) -> list[str]:
    if key == "":
        return []
    named = [name for name in columns if key and folded(name) == folded(key)]
    return named or [name for name in columns if folded(name) in IMAGE_COLUMNS]


def _with_own_images(row: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each message that has an image or a part for one, with its column."""
    for name, value in row.items():
        for message in value if isinstance(value, list) else [value]:
            is_message = isinstance(message, dict) and ("role" in message or "from" in message)
            if is_message and (message.get("images") or any(map(is_image_part, _parts(message)))):
                yield name, message


def _parts(message: dict[str, Any]) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else []


def _text_of(part: Any) -> str:
    if is_image_part(part):
        return MARKER
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise BadRow("a message has 'images', and a part that is neither text nor an image")
    return text


def _holds_an_image(part: Any) -> bool:
    return is_image_part(part) and any(part.get(key) for key in SOURCES)


def _source(value: Any, column: str) -> str | bytes:
    """Return an image's bytes, or the text that says where they are."""
    if isinstance(value, Binary):
        return value.content
    if isinstance(value, str) and value.strip():
        return value.strip()
    if not (isinstance(value, dict) and any(value.get(key) for key in SOURCES)):
        raise BadRow(f"{column!r} holds {str(value)[:40]!r}, where an image should be")
    for key in (key for key in value if key not in (*SOURCES, *DESCRIPTIONS) and value[key] is not None):
        raise BadRow(f"an image in {column!r} has {key[:40]!r}, which Rota takes only in data.processor_args, for all")
    return _source(next(value[key] for key in SOURCES if value.get(key)), column)


def _file_of(source: str, origin: Origin) -> Path:
    if source.startswith("file://"):
        source = unquote(urlsplit(source).netloc + urlsplit(source).path)
    return (origin.folder / os.path.expanduser(source)).absolute()


def _file_content(file: Path) -> bytes:
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadImage("is not a file")
        if status.st_size > MAX_FILE_BYTES:
            raise BadImage(TOO_MANY_BYTES)
        return file.read_bytes()
    except (OSError, ValueError) as error:
        raise BadImage(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
