"""This module holds a group's new scores against its stored ones, and says what has changed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flows.launch.one_process import shown_score
from flows.rescore.columns import StoredSample
from flows.store.prompt_scores import excerpt
from stages.ops.failures import is_failure, is_not_applicable


@dataclass(frozen=True)
class Group:
    phase: str
    episode: int
    samples: list[StoredSample]
    before: np.ndarray
    after: np.ndarray

    @cached_property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return for each pair of responses which is the better, before and after: 1, -1, or 0 for a tie."""
        first, second = np.triu_indices(len(self.samples), 1)
        before, after = (np.sign(ranks[second] - ranks[first]) for ranks in map(ranks_of, (self.before, self.after)))
        return before, after

    @property
    def change(self) -> int:
        """Return 2 for each pair that is reversed, and 1 for each tie that is made or broken."""
        before, after = self.pairs
        return int(np.abs(before - after).sum())

    @property
    def has_failed(self) -> bool:
        return bool(is_failure(self.after).all())


def ranks_of(scores: np.ndarray) -> np.ndarray:
    """Return each response's rank, from 1 for the best. Equal ones share theirs, and those with no reward are last."""
    ordered = np.where(np.isfinite(scores), scores, -np.inf)
    ranks: np.ndarray = 1 + (ordered[None, :] > ordered[:, None]).sum(axis=1)
    return ranks


def changed_groups(groups: list[Group], most: int) -> Iterator[str]:
    for group in sorted((group for group in groups if group.change), key=lambda group: -group.change)[:most]:
        first = group.samples[0]
        place = [f"Episode {group.episode}", "" if group.phase == "train" else group.phase, first.get("task")]
        yield f"{', '.join(filter(None, place))}, group {first['group_id']}: {_line(first['prompt'])}"
        yield f"  {'rank':^8}  {'reward':^22}  response"
        before, after = ranks_of(group.before), ranks_of(group.after)
        for row in np.lexsort((before, after)):
            scores = f"{shown_score(group.before[row]):>9} -> {shown_score(group.after[row]):<9}"
            yield f"  {before[row]:>2} -> {after[row]:<2}  {scores}  {_line(group.samples[row]['response'])}"
        yield ""


def summary(groups: list[Group], shown: int) -> Iterator[str]:
    before, after = (np.concatenate([getattr(group, side) for group in groups]) for side in ("before", "after"))
    was, now = (np.concatenate(side) for side in zip(*(group.pairs for group in groups), strict=True))
    changed = sum(bool(group.change) for group in groups)
    episodes = len({group.episode for group in groups})
    more = f" --show {changed} prints them all." if changed > shown else ""
    yield f"Episodes: {episodes}, groups: {len(groups)}, samples: {len(after)}."
    is_same = (before == after) | (is_failure(before) & is_failure(after))
    yield f"Scores that change: {(~is_same & ~(is_not_applicable(before) & is_not_applicable(after))).sum()}."
    if len(now):
        yield f"Groups whose order changes: {changed}.{more}"
        ties = f"newly tied: {((was != 0) & (now == 0)).sum()}, no longer tied: {((was == 0) & (now != 0)).sum()}"
        yield f"Pairs of responses: {len(now)}. Reversed: {(was * now < 0).sum()}, {ties}."
        tied = [sum(not group.pairs[side].any() for group in groups) for side in (0, 1)]
        yield f"Groups in which all tie: {tied[0]} -> {tied[1]}."
    else:
        yield "Each group has one response, so there is no order to change."
    yield f"Mean of the scored samples: {_mean(before)} -> {_mean(after)}."
    for what, holds in (("with no reward", is_failure), ("that no reward applies to", is_not_applicable)):
        if holds(before).any() or holds(after).any():
            yield f"Samples {what}: {holds(before).sum()} -> {holds(after).sum()}."


def _mean(scores: np.ndarray) -> str:
    scored = scores[np.isfinite(scores)]
    return f"{scored.mean(dtype=np.float64):.4g}" if len(scored) else "none"


def _line(content: object) -> str:
    return " ".join(excerpt(content, 120).split())
