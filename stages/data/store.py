"""A `Store` holds examples by number. Beyond a few megabytes they go to a temporary file, so memory stays flat."""

import hashlib
import json
import pickle
import tempfile
import threading
import weakref
from array import array
from typing import Any, NamedTuple

from conf.errors import Refusal
from stages.chat import content_of
from stages.data.layouts import Example
from stages.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, without_nulls

CANONICAL = json.JSONEncoder(sort_keys=True, ensure_ascii=False, check_circular=False)


class Canonical(NamedTuple):
    """`Canonical` has the same bytes for the same content, whatever the file's format or order of keys."""

    text: bytes  # the prompt, the responses' text and the row. Stored runs hold its digest, so it must not change
    turns: bytes  # what responses hold beyond their text


def canonical(example: Example) -> Canonical:
    prompt, responses, row, *_ = example
    if not isinstance(prompt, str) and "chat_template_kwargs" in prompt[0]:  # the row has them too
        prompt = [{key: value for key, value in prompt[0].items() if key != "chat_template_kwargs"}, *prompt[1:]]
    turns = [response for response in responses if not isinstance(response, str)]
    return Canonical(_encoded([prompt, list(map(content_of, responses)), row]), _encoded(turns) if turns else b"")


def _encoded(value: list[Any]) -> bytes:
    text = CANONICAL.encode(value)
    if len(text) > 2 * MAX_ROW_CHARACTERS:  # a response stands in it twice
        raise BadRow(TOO_LARGE)
    if ": null" in text:
        text = CANONICAL.encode(without_nulls(value))
    try:
        return text.encode()
    except UnicodeError:
        raise BadRow("it holds half of a surrogate pair, as where an emoji was cut in two") from None


class Store:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(32 * 2**20)  # noqa: SIM115
        self._offsets, self._lock = array("q", [0]), threading.Lock()
        self.digest, self.turn_digest = hashlib.sha256(), hashlib.sha256()
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Example:
        with self._lock:
            self._file.seek(self._offsets[index])
            return Example(*pickle.loads(self._file.read(self._offsets[index + 1] - self._offsets[index])))

    def append(self, example: Example, content: Canonical) -> None:
        """Add an example. Every example must be added before the first is read."""
        self.digest.update(content.text)
        self.turn_digest.update(content.turns)
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(tuple(example))))
        except OSError as error:
            raise Refusal(
                f"The rows cannot be kept in '{tempfile.gettempdir()}': {error.strerror}. Set TMPDIR elsewhere."
            ) from error
