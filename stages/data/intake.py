"""An `Intake` checks, measures and stores each row, and counts the rows that are bad or too long."""

import hashlib
import json
import pickle
import tempfile
import threading
import weakref
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from conf.errors import Refusal
from conf.schema.data import ASSUMED_PROMPT_TOKENS, DataConfig, RowLengths
from stages.chat import content_of
from stages.data.layouts import Example
from stages.data.lengths import AtLeast, Counts, RowLimits, Screen, image_tokens, shortened, token_counts
from stages.data.messages import Content
from stages.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Origin, without_nulls
from stages.data.tokenizer import Tokenizer
from stages.images.references import ImageRef, images_in

CANONICAL = json.JSONEncoder(sort_keys=True, ensure_ascii=False, check_circular=False)
BLOCK_ROWS, BLOCK_BYTES = 1024, 2**20  # what is sent to the tokenizer at once
ROWS_MEASURED = 10_000  # Later rows are tokenized only if they may be too long, or the longest and not short.
PLACES_SHOWN, MOST_FORMS = 3, 256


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
    """A `Store` holds examples by number. Beyond a few megabytes they go to a temporary file, so memory stays flat."""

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
            folder = tempfile.gettempdir()
            raise Refusal(f"The rows cannot be kept in '{folder}': {error.strerror}. Set TMPDIR elsewhere.") from error


class Intake:
    def __init__(self, settings: DataConfig, tokenizer: Tokenizer | None, limits: RowLimits | None) -> None:
        self.settings, self.tokenizer, self.limits = settings, tokenizer, limits
        self.store, self.read = Store(), 0
        self.has_dialogues = False  # whether an example is trained on turn by turn
        self._screen = Screen(tokenizer, limits) if tokenizer and limits else None
        self.forms: dict[tuple[str, ...], Content] = {}  # a prompt for each order of roles; () is text
        self._counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = {"bad": [], "drop": [], "truncate": [], "refuse": []}
        self._longest: Counts = (0, 0)
        self._longest_response = 1
        self._longest_row: str | None = None
        self._first_counts: list[Counts] = []
        self.has_images = False
        self._most_image_tokens = self._all_image_tokens = 0

    def take(self, examples: Iterator[tuple[int, Any]], origin: Origin, most: int | None) -> None:
        block: list[tuple[int, Example, Canonical]] = []
        size = 0
        for line, example in islice(examples, most):
            self.read += 1
            try:
                if isinstance(example, BadRow):
                    raise example
                block.append((line, example, canonical(example)))
            except BadRow as error:
                self._bad(origin.at(line), error)
                continue
            size += sum(map(len, block[-1][2]))
            if len(block) == BLOCK_ROWS or size > BLOCK_BYTES:
                self._admit(block, origin)
                block, size = [], 0
        self._admit(block, origin)

    def lengths(self) -> RowLengths | None:
        """Return the lengths of the stored rows. The means are those of the first `ROWS_MEASURED`."""
        if not self._first_counts:
            return None
        prompt, whole = (sum(counts) / len(counts) for counts in zip(*self._first_counts, strict=True))
        return RowLengths(
            *(*self._longest, self._longest_response, self._longest_row, prompt, whole - prompt or None),
            image_tokens=self._most_image_tokens,
            mean_image_tokens=self._all_image_tokens / max(len(self.store), 1),
        )

    def notes(self) -> list[str]:
        """Return what was skipped, dropped or cut, or refuse the rows that are too long."""

        def places(what: str) -> str:
            return "; ".join(self._places[what]) + ("; ..." if self._counts[what] > PLACES_SHOWN else ".")

        def overlong(what: str) -> str:
            assert self.limits
            return f"{self._counts[what]:,} of {self.read:,} rows longer than {self.limits.origin}: {places(what)}"

        if self._counts["refuse"]:
            raise Refusal(
                f"There are {overlong('refuse')}\n"
                "Set data.overlong=drop to leave them out, or data.overlong=truncate to cut them."
            )
        notes = []
        if count := self._counts["bad"]:
            notes.append(f"Skipped {count:,} bad row(s) of {self.read:,}: {places('bad')}")
        for what, done in (("drop", "Dropped"), ("truncate", "Truncated")):
            if self._counts[what]:
                notes.append(f"{done} {overlong(what)}")
        return notes

    def _admit(self, block: list[tuple[int, Example, Canonical]], origin: Origin) -> None:
        counts: list[Any] = [self._enough_of_a_count(example) for _, example, _ in block]
        doubtful = {at: block[at][1]._replace(row={}) for at, count in enumerate(counts) if not count}
        if doubtful and self.tokenizer and self.limits:
            exact = self.tokenizer.apply(token_counts, list(doubtful.values()), self.limits)
            for at, count in zip(doubtful, exact, strict=True):
                counts[at] = count
        images: list[list[ImageRef]] = []  # of each row that has any
        for at, (line, example, content) in enumerate(block):
            place = origin.at(line)
            fitted = self._fitted(example, counts[at], place, at in doubtful) if counts[at] else example
            if isinstance(fitted, BadRow):
                self._bad(place, fitted)
            elif fitted:
                self._note_form(fitted.prompt)
                self.has_dialogues |= fitted.every_turn
                self.store.append(fitted, content if fitted is example else canonical(fitted))
                images += filter(None, [list(images_in(fitted.prompt))])
        self._measure_images(images)

    def _measure_images(self, images: list[list[ImageRef]]) -> None:
        self.has_images |= bool(images)
        if images and self.tokenizer:
            tokens = self.tokenizer.apply(image_tokens, images)
            self._most_image_tokens = max(self._most_image_tokens, *tokens)
            self._all_image_tokens += sum(tokens)

    def _enough_of_a_count(self, example: Example) -> Counts | None:
        """Return a bound on the example's tokens, if its exact counts would change nothing that matters."""
        if not (self._screen and self.limits) or len(self._first_counts) < ROWS_MEASURED:
            return None
        bound = self._screen.at_most(example)
        if not bound or not self.limits.admit(bound):
            return None
        is_short = bound[1] <= max(self._longest[1], ASSUMED_PROMPT_TOKENS)
        return bound if is_short or self.limits.sizes_the_plan else None

    def _fitted(self, example: Example, counts: Counts | BadRow, place: str, is_exact: bool) -> Example | BadRow | None:
        assert self.limits
        assert self.tokenizer
        if isinstance(counts, BadRow):
            return counts
        if self.limits.admit(counts):
            self._measure(counts, place if is_exact else None)
            context = 0 if example.every_turn and not is_exact else counts[0]
            self._longest_response = max(self._longest_response, counts[1] - context)
            return example
        action = "drop" if counts[0] > self.limits.dropped_beyond else self.limits.overlong
        self._count(action, f"{place} ({'over ' if isinstance(counts[1], AtLeast) else ''}{counts[1]} tokens)")
        if action != "truncate":
            return None
        cut = self.tokenizer.apply(shortened, example, self.limits)
        if not isinstance(cut, BadRow):
            most = self.limits.whole if cut.responses else self.limits.prompt
            self._measure((self.limits.prompt, most), place)
            self._longest_response = most
        return cut

    def _measure(self, counts: Counts, place: str | None) -> None:
        if len(self._first_counts) < ROWS_MEASURED:
            self._first_counts.append(counts)
        if counts[1] > self._longest[1]:
            self._longest_row = place
        self._longest = max(self._longest[0], counts[0]), max(self._longest[1], counts[1])

    def _note_form(self, prompt: Content) -> None:
        if len(self.forms) < MOST_FORMS:
            self.forms.setdefault(() if isinstance(prompt, str) else tuple(one["role"] for one in prompt), prompt)

    def _bad(self, place: str, error: BadRow) -> None:
        if self.settings.bad_rows == "refuse":
            raise Refusal(f"{place}: {error}. Fix the row, or set data.bad_rows=skip.")
        self._count("bad", f"{place}: {error}")

    def _count(self, what: str, place: str) -> None:
        self._counts[what] += 1
        if self._counts[what] <= PLACES_SHOWN:
            self._places[what].append(place)
