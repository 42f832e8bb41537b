"""`search` finds a page of a run's kept samples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from flows.report.sample_rows import Sample
from flows.store.sample_index import SampleIndex, index_file
from flows.store.samples import sample_episodes, sample_file
from flows.view.reading import Deadline
from flows.view.runs import Run
from flows.view.sample_files import indexed, rows_with_sign, rows_with_text, sample_at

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
    page: int = Field(1, ge=1, le=10**9)


class Found(NamedTuple):
    episode: int
    row: int
    sample: Sample


class Candidate(NamedTuple):
    episode: int
    row: int
    score: float | None


@dataclass(frozen=True)
class Results:
    found: list[Found]
    skipped: int  # the matches on earlier pages
    has_more: bool
    damaged: list[str]  # the files with a line of this page that cannot be read


def search(run: Run, query: SampleQuery, deadline: Deadline) -> Results:
    """Read only as many episodes as it takes to fill the page, unless the order is by score."""
    candidates = _by_the_indexes(run, query, deadline)
    if query.order in ("highest", "lowest"):
        sign = -1 if query.order == "highest" else 1
        ranked = sorted(candidates, key=lambda one: math.inf if one.score is None else sign * one.score)
        candidates = deadline.until(ranked) if query.text else iter(ranked)
    if query.text:
        candidates = _with_the_text(run, query, candidates)
    skipped = (query.page - 1) * SAMPLES_A_PAGE
    matches = list(islice(candidates, skipped, skipped + SAMPLES_A_PAGE + 1))
    found, damaged = [], set()
    for episode, row, _ in matches[:SAMPLES_A_PAGE]:
        file = sample_file(run.path, query.phase, episode)
        if sample := sample_at(file, row):
            found.append(Found(episode, row, sample))
        else:
            damaged.add(file.name)
    return Results(found, skipped, len(matches) > SAMPLES_A_PAGE, sorted(damaged))


def _by_the_indexes(run: Run, query: SampleQuery, deadline: Deadline) -> Iterator[Candidate]:
    first = query.first or 0
    last = run.last_episode if query.last is None else min(query.last, run.last_episode)
    episodes = [episode for episode in sample_episodes(run.path, query.phase) if first <= episode <= last]
    is_by_score = query.order in ("highest", "lowest")
    for episode in deadline.until(episodes if query.order == "oldest" else episodes[::-1]):
        file = sample_file(run.path, query.phase, episode)
        if query.text and not is_by_score and not rows_with_text(file, query.text):
            continue
        index = indexed(file, index_file(run.path, query.phase, episode))
        rows = _rows_in_range(index, query)
        if run.history.task:
            rows = [row for row in rows if index.tasks and index.tasks[row] == run.history.task]
        if query.finish_reason:
            rows = [row for row in rows if index.finish_reasons[row] == query.finish_reason]
        if query.sign and index.signs is not None:
            rows = [row for row in rows if query.sign in index.signs[row]]
        elif query.sign and rows:
            rows = sorted(rows_with_sign(file, query.sign).intersection(rows))
        yield from (Candidate(episode, row, index.scores[row]) for row in rows)


def _rows_in_range(index: SampleIndex, query: SampleQuery) -> list[int]:
    scores = np.array(index.scores, np.float32)  # as rewards are, so that a score of 0.7 is at least 0.7
    wanted = np.ones(len(scores), bool)
    if query.min_score is not None:
        wanted &= scores >= np.float32(query.min_score)
    if query.max_score is not None:
        wanted &= scores <= np.float32(query.max_score)
    return list(np.flatnonzero(wanted).tolist())


def _with_the_text(run: Run, query: SampleQuery, candidates: Iterator[Candidate]) -> Iterator[Candidate]:
    rows: dict[int, frozenset[int]] = {}
    for candidate in candidates:
        if candidate.episode not in rows:
            rows[candidate.episode] = rows_with_text(sample_file(run.path, query.phase, candidate.episode), query.text)
        if candidate.row in rows[candidate.episode]:
            yield candidate
