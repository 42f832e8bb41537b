"""`tokens_of` turns a kept sample's ids into pieces of text, each with its numbers and its shade."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from flows.store.token_values import read_token_values, tokenizer_file
from flows.view.reading import while_unchanged
from flows.view.runs import Run
from flows.view.search import Found
from stages.images.placeholders import counted, is_a_run

SHADES = 4  # on each side of 0. The style sheet has a class for each
LONGEST_PIECE = 12  # tokens. Several in a row may each end inside a character
WORDS = {"advantage": "advantage", "kl": "KL", "reverse_kl": "KL to the teacher", "logprob": "log-probability"}


@dataclass(frozen=True)
class Piece:
    """A `Piece` is one token, or the few that it takes to complete a character."""

    text: str
    shade: int  # from -SHADES to SHADES
    figures: str


@dataclass(frozen=True)
class Stretch:
    trained: bool
    pieces: list[Piece]


@dataclass(frozen=True)
class Tokens:
    stretches: list[Stretch]
    choices: dict[str, str]  # the numbers that could shade them, and the words for each
    shaded_by: str
    darkest: float


def tokens_of(run: Run, phase: str, found: Found, shade_by: str) -> Tokens | None:
    """Return the response's tokens, or None if the run has not stored what that takes."""
    ids = found.sample.get("response_ids") or []
    stored = read_token_values(run.path, phase, found.episode, found.row, ids)
    tokenizer = _tokenizer(tokenizer_file(run.path)) if ids and stored else None
    if tokenizer is None:
        return None
    trained = stored["trained"]
    numbers = {name: stored[name].astype(float) for name in WORDS if name in stored}
    shade_by = shade_by if shade_by in numbers else next(iter(numbers), "")
    values = np.nan_to_num(numbers[shade_by]) * trained if shade_by else np.zeros(len(ids))
    darkest = float(np.abs(values).max())
    shades = np.rint(values / (darkest or 1) * SHADES).astype(int).tolist()
    figures = [[f"{WORDS[name]} {value:.3g}" for value in column.tolist()] for name, column in numbers.items()]

    def piece(start: int, stop: int, text: str) -> Piece:
        lines = [", ".join([f"token {ids[at]}", *(one[at] for one in figures)]) for at in range(start, stop)]
        return Piece(text, max(shades[start:stop], key=abs), "\n".join(lines))

    stretches = []
    for is_trained, spans in groupby(_decoded(tokenizer, ids, trained.tolist()), lambda span: trained[span[0]]):
        pieces = [piece(*span) for span in spans]
        stretches.append(Stretch(bool(is_trained), pieces if is_trained else list(_with_runs_counted(pieces))))
    return Tokens(stretches, {name: WORDS[name] for name in numbers}, shade_by, darkest)


def _with_runs_counted(pieces: list[Piece]) -> Iterator[Piece]:
    """Yield one piece for the placeholders of an image."""
    for text, alike in groupby(pieces, lambda piece: piece.text):
        run = list(alike)
        yield from [Piece(counted(text, len(run)), 0, f"{len(run)} tokens")] if is_a_run(text, len(run)) else run


def _decoded(tokenizer: Tokenizer, ids: list[int], trained: list[bool]) -> Iterator[tuple[int, int, str]]:
    """Yield the start, the stop and the text of each piece.

    A piece is decoded behind the one before it, since SentencePiece drops the space that a text begins with.
    """
    before = start = 0
    for stop in range(1, len(ids) + 1):
        known, text = (tokenizer.decode(ids[before:end], skip_special_tokens=False) for end in (start, stop))
        may_go_on = stop < len(ids) and trained[stop] == trained[start] and stop - start < LONGEST_PIECE
        if text.endswith("\N{REPLACEMENT CHARACTER}") and may_go_on:
            continue
        if text.startswith(known):
            yield start, stop, text[len(known) :]
        else:
            yield start, stop, tokenizer.decode(ids[start:stop], skip_special_tokens=False)
        before, start = start, stop


@while_unchanged(4)
def _tokenizer(file: Path) -> Tokenizer | None:
    try:
        return Tokenizer.from_file(str(file))
    except Exception:  # the library raises no narrower type
        return None
