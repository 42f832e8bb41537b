"""The column `image_spans` says which tokens of a sample stand for which image.

Features are placed by these spans, and never by a token's id. So a placeholder that the policy has sampled, or that a
text has spelt, is an ordinary token.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

IMAGE_SPANS = "image_spans"


class ImageSpan(NamedTuple):
    """An `ImageSpan` is a run of placeholder tokens. An image that is cut into tiles has several."""

    start: int  # among a sample's `prompt_ids`, followed by its `response_ids`
    length: int
    offset: int  # of its first token among the image's
    total: int  # the image's tokens
    high: int  # the two halves of the image's digest
    low: int

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def digest(self) -> str:
        return np.array([self.high, self.low], ">i8").tobytes().hex()

    @classmethod
    def of(cls, digest: str, length: int, offset: int, total: int) -> "ImageSpan":
        return cls(0, length, offset, total, *np.frombuffer(bytes.fromhex(digest), ">i8").tolist())


class SpanStart(int):
    """A `SpanStart` is the first id of a span. It keeps the span with it, however lists of ids are cut and joined."""

    span: ImageSpan


def spans_of(ids: Iterable[int]) -> np.ndarray:
    """Return a sample's row of the column: an int64 array with the fields of an `ImageSpan` in each row."""
    spans = [token.span._replace(start=at) for at, token in enumerate(ids) if type(token) is SpanStart]
    return np.array(spans, np.int64).reshape(-1, len(ImageSpan._fields))


def each_span(spans: np.ndarray | None) -> Iterator[ImageSpan]:
    return map(ImageSpan._make, [] if spans is None else spans.tolist())


def spans_between(spans: np.ndarray, start: int, stop: int) -> np.ndarray | None:
    """Return the spans of the tokens from `start` to `stop`, counted from `start`, or None if there are none."""
    own = spans[(spans[:, 0] >= start) & (spans[:, 0] < stop)]
    own[:, 0] -= start
    return own if len(own) else None
