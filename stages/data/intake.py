"""Checks each row and stores it, and counts the rows that are bad or too long."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from conf.errors import Refusal
from conf.schema.data import DataConfig
from stages.chat.dialogues import trained_turns
from stages.data.layouts import Example
from stages.data.lengths import Limits, Screen, shortened, token_counts
from stages.data.messages import Content
from stages.data.rows import BadRow, Origin
from stages.data.store import Canonical, Store, canonical
from stages.data.tokenizer import Tokenizer

BLOCK_ROWS, BLOCK_BYTES = 1024, 2**21  # what is tokenised at once
PLACES_SHOWN, MOST_FORMS = 3, 256


class Intake:
    """With no tokenizer and no limits, lengths are not checked."""

    def __init__(self, settings: DataConfig, tokenizer: Tokenizer | None, limits: Limits | None) -> None:
        self.settings, self.tokenizer, self.limits = settings, tokenizer, limits
        self.store, self.read = Store(), 0
        self.earlier_turns = 0  # of the assistant, in the stored prompts
        self._screen = Screen(tokenizer, limits) if tokenizer and limits else None
        self.forms: dict[tuple[str, ...], Content] = {}  # a prompt for each order of roles; () is text
        self._counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = {"bad": [], "overlong": []}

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

    def notes(self) -> list[str]:
        def places(what: str) -> str:
            return "; ".join(self._places[what]) + ("; ..." if self._counts[what] > PLACES_SHOWN else ".")

        notes = []
        if count := self._counts["bad"]:
            notes.append(f"Skipped {count:,} bad row(s) of {self.read:,}: {places('bad')}")
        if self.limits and (count := self._counts["overlong"]):
            found = f"{count:,} of {self.read:,} rows longer than {self.limits.origin}: {places('overlong')}"
            if self.settings.overlong == "refuse":
                raise Refusal(f"There are {found}\nRaise the limit, or set data.overlong to drop or truncate.")
            notes.append(f"{'Dropped' if self.settings.overlong == 'drop' else 'Truncated'} {found}")
        return notes

    def _admit(self, block: list[tuple[int, Example, Canonical]], origin: Origin) -> None:
        doubtful = [at for at, (_, one, _) in enumerate(block) if self._screen and not self._screen.surely_fits(one)]
        counts: dict[int, Any] = {}
        if doubtful and self.tokenizer:
            texts = [block[at][1]._replace(row={}) for at in doubtful]
            counts = dict(zip(doubtful, self.tokenizer.apply(token_counts, texts, self.limits), strict=True))
        for at, (line, example, content) in enumerate(block):
            fitted = self._fitted(example, counts[at], origin.at(line)) if at in counts else example
            if isinstance(fitted, BadRow):
                self._bad(origin.at(line), fitted)
            elif fitted:
                self._note_form(fitted.prompt)
                if fitted.responses and not isinstance(fitted.prompt, str):
                    self.earlier_turns += len(trained_turns(fitted.prompt))
                self.store.append(fitted, content if fitted is example else canonical(fitted))

    def _fitted(self, example: Example, counts: tuple[int, int] | BadRow, place: str) -> Example | BadRow | None:
        assert self.limits
        assert self.tokenizer
        if isinstance(counts, BadRow):
            return counts
        if counts[0] <= self.limits.prompt and counts[1] <= self.limits.whole:
            return example
        self._count("overlong", f"{place} ({counts[1]} tokens)")
        return self.tokenizer.apply(shortened, example, self.limits) if self.settings.overlong == "truncate" else None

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
