"""Examples by number. Beyond a few megabytes they wait in a temporary file, so memory does not grow with the data."""

import hashlib
import json
import pickle
import tempfile
import threading
import weakref
from array import array

from conf.errors import Refusal
from stages.data.layouts import Example
from stages.data.messages import without_nulls
from stages.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow

CANONICAL = json.JSONEncoder(sort_keys=True, ensure_ascii=False, check_circular=False)


def canonical(example: Example) -> bytes:
    """The same bytes for the same content, whatever the file's format or order of keys."""
    text = CANONICAL.encode(example)
    if len(text) > 2 * MAX_ROW_CHARACTERS:  # a response stands in it twice
        raise BadRow(TOO_LARGE)
    if ": null" in text:
        text = CANONICAL.encode(without_nulls(list(example)))
    try:
        return text.encode()
    except UnicodeError:
        raise BadRow("it holds half of a surrogate pair, as where an emoji was cut in two") from None


class Store:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(32 * 2**20)  # noqa: SIM115
        self._offsets, self._lock = array("q", [0]), threading.Lock()
        self.digest = hashlib.sha256()
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Example:
        with self._lock:
            self._file.seek(self._offsets[index])
            return Example(*pickle.loads(self._file.read(self._offsets[index + 1] - self._offsets[index])))

    def append(self, example: Example, content: bytes) -> None:
        """All are appended before any is read."""
        self.digest.update(content)
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(tuple(example))))
        except OSError as error:
            raise Refusal(
                f"The rows cannot be kept in '{tempfile.gettempdir()}': {error.strerror}. Set TMPDIR elsewhere."
            ) from error
