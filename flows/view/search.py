"""`search` finds a page of a run's kept samples."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from flows.report.sample_rows import Sample
from flows.store.samples import sample_episodes, sample_file
from flows.view.reading import Deadline
from flows.view.runs import Run
from flows.view.sample_files import Index, index_of, rows_with_sign, rows_with_text, sample_at

SAMPLES_A_PAGE = 30


class SampleQuery(BaseModel):
    phase: str = ""
    text: str = ""
    min_score: FiniteFloat | None = None
    max_score: FiniteFloat | None = None
    finish_reason: str = ""
    sign: str = ""
    first: int | None = None  # episode
    last: int | None = None
    order: Literal["newest", "oldest", "highest", "lowest"] = "newest"
    page: int = Field(1, ge=1)


class Found(NamedTuple):
    episode: int
    row: int
    sample: Sample


@dataclass(frozen=True)
class Results:
    found: list[Found]
    has_more: bool
    total: int | None  # None if the search stopped at the end of the page, or at the deadline
    damaged: list[str]  # the files that have lines which cannot be read


def search(run: Run, query: SampleQuery, deadline: Deadline) -> Results:
    files = _files(run, query)
    needs_index = query.finish_reason or query.order in ("highest", "lowest")
    needs_index = needs_index or query.min_score is not None or query.max_score is not None
    needs_parsing = query.text or query.sign
    end = query.page * SAMPLES_A_PAGE

    places: list[tuple[int, int]] = []
    damaged: list[str] = []
    if needs_parsing and not needs_index:  # the first files may fill the page
        for episode in deadline.until(files):
            places += [(episode, row) for row in sorted(_parsed_matches(files[episode], query))]
            if len(places) > end:
                break
    else:
        indexes = {episode: index_of(files[episode]) for episode in deadline.until(files)}
        damaged = [files[episode].name for episode, index in indexes.items() if not index.is_whole.all()]
        places = _in_order(indexes, query)
        if needs_parsing:
            places = _first_matches(places, files, query, end + 1, deadline)

    is_counted = not deadline.was_missed and not (needs_parsing and len(places) > end)
    samples = [(episode, row, sample_at(files[episode], row)) for episode, row in places[end - SAMPLES_A_PAGE : end]]
    found = [Found(episode, row, sample) for episode, row, sample in samples if sample]
    return Results(found, len(places) > end, len(places) if is_counted else None, damaged)


def _files(run: Run, query: SampleQuery) -> dict[int, Path]:
    first = query.first or 0
    last = run.last_episode if query.last is None else min(query.last, run.last_episode)
    episodes = [episode for episode in sample_episodes(run.path, query.phase) if first <= episode <= last]
    if query.order != "oldest":
        episodes.reverse()
    return {episode: sample_file(run.path, query.phase, episode) for episode in episodes}


def _in_order(indexes: dict[int, Index], query: SampleQuery) -> list[tuple[int, int]]:
    """Return the episode and line of each sample that the indexes let through. Those with no score sort last."""
    if not indexes:
        return []
    scores, reasons, wanted = map(np.concatenate, zip(*indexes.values(), strict=True))
    sizes = [len(index.scores) for index in indexes.values()]
    episodes, rows = np.repeat(list(indexes), sizes), np.concatenate([np.arange(size) for size in sizes])
    scores = scores.astype(np.float32)  # as rewards are, so that a score of 0.7 is at least 0.7
    if query.min_score is not None:
        wanted &= scores >= np.float32(query.min_score)
    if query.max_score is not None:
        wanted &= scores <= np.float32(query.max_score)
    if query.finish_reason:
        wanted &= reasons == query.finish_reason
    chosen = np.flatnonzero(wanted)
    if query.order in ("highest", "lowest"):
        keys = -scores if query.order == "highest" else scores
        chosen = chosen[np.argsort(keys[chosen], kind="stable")]
    return list(zip(episodes[chosen].tolist(), rows[chosen].tolist(), strict=True))


def _first_matches(
    places: list[tuple[int, int]], files: dict[int, Path], query: SampleQuery, count: int, deadline: Deadline
) -> list[tuple[int, int]]:
    matches: dict[int, frozenset[int]] = {}
    found = []
    for episode, row in deadline.until(places):
        if episode not in matches:
            matches[episode] = _parsed_matches(files[episode], query)
        if row in matches[episode]:
            found.append((episode, row))
            if len(found) == count:
                break
    return found


def _parsed_matches(file: Path, query: SampleQuery) -> frozenset[int]:
    """Return the lines of `file` that have the query's text and its sign. The query has at least one of them."""
    if not query.text:
        return rows_with_sign(file, query.sign)
    rows = rows_with_text(file, query.text)
    if rows and query.sign:
        return rows & rows_with_sign(file, query.sign)
    return rows
