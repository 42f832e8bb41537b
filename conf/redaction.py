"""A `Redactor` takes known secrets out of texts, nested values and a process's output."""

import io
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

REDACTED = "<redacted>"
SHORTEST_SECRET = 8  # a shorter value, such as `1` or `true`, would match all over the text
SHORTEST_TOKEN = 20  # a shorter value may be an ordinary word, such as a user's name
MASK_START = "<redacted:"
AUTH_SCHEME = re.compile(r"^(bearer|basic|token) +", re.I)
URL_PATH = re.compile(r"\w+://[^/]+(/.*)")


class Redactor:
    """A `Redactor` knows each secret under a label, such as the setting or the variable that holds it."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self.secrets = dict(secrets)
        spellings = {spelling: REDACTED for secret in secrets.values() for spelling in _spellings(secret)}
        # MASK_START is masked too, so that a text which the policy wrote cannot unmask into a secret.
        masks = {secret: f"{MASK_START}{label}>" for label, secret in {**secrets, "": MASK_START}.items()}
        self._scrub, self._mask = _replacing(spellings), _replacing(spellings | masks)
        self._unmask = _replacing({mask: secret for secret, mask in masks.items()})

    def scrub(self, value: Any) -> Any:
        return map_texts(self._scrub, value) if self.secrets else value

    def mask(self, value: Any) -> Any:
        """Return `value` with its label in the place of each secret, so that `unmask` can put the secret back."""
        return map_texts(self._mask, value)

    def unmask(self, value: Any) -> Any:
        return map_texts(self._unmask, value)

    def scrub_output(self) -> None:
        """Scrub all that Python code in this process prints from now on."""
        sys.stdout, sys.stderr = _ScrubbedStream(1, self), _ScrubbedStream(2, self)


class _ScrubbedStream(io.TextIOWrapper):
    def __init__(self, descriptor: int, redactor: Redactor) -> None:
        super().__init__(io.FileIO(descriptor, "w", closefd=False), errors="backslashreplace", write_through=True)
        self._redactor = redactor

    def write(self, text: str) -> int:
        super().write(self._redactor.scrub(text))
        return len(text)


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Return `value` with `change` applied to each text in it, at any depth of the built-in containers."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, bytes):
        return change(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")
    if isinstance(value, dict):
        return {map_texts(change, key): map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(change, item) for item in value]
    if type(value) in (tuple, set):
        return type(value)(map_texts(change, item) for item in value)
    return value


def _replacing(replacements: Mapping[str, str]) -> Callable[[str], str]:
    """Return a function that replaces in one pass, so that no secret is looked for in another's stand-in."""
    pattern = re.compile("|".join(map(re.escape, sorted(replacements, key=len, reverse=True))))
    return lambda text: pattern.sub(lambda match: replacements[match[0]], text)


def _spellings(secret: str) -> Iterator[str]:
    """Yield the ways in which a secret turns up in a message: bare, in a URL, in JSON, or as Python shows it."""
    forms = {secret, AUTH_SCHEME.sub("", secret.strip())}
    url = URL_PATH.fullmatch(secret)
    if url and len(url[1]) >= SHORTEST_TOKEN:
        forms.add(url[1])  # HTTP clients name a request's path apart from its host
    for form in forms:
        if len(form) >= SHORTEST_SECRET:
            raw = form.encode(errors="surrogateescape")
            yield from (form, quote(raw), quote(raw, safe=""), quote_plus(raw))
            yield from (json.dumps(form)[1:-1], repr(form)[1:-1], ascii(form)[1:-1], repr(raw)[2:-1])
