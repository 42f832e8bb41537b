"""`PassRates` follows each prompt across episodes, and finds the falls in reward that the draw of prompts explains."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np

from flows.store.prompt_scores import Draw, draw_of, draws_file, read_draws
from flows.store.samples import sample_file
from flows.view.reading import Deadline, while_unchanged
from flows.view.runs import Run
from flows.view.sample_files import FILES_CACHED, samples_in

NEVER, SOMETIMES, ALWAYS = "never", "sometimes", "always"
FEWEST_ATTEMPTS = 4  # a prompt that failed less often than this explains no fall
LEAST_FALL = 0.15  # in an episode's pass rate
LEAST_EXPLAINED = 0.25  # of that fall


@dataclass(slots=True)
class Tally:
    passes: int = 0
    attempts: int = 0

    @property
    def rate(self) -> float:
        return self.passes / self.attempts


@dataclass(slots=True)
class PromptRecord(Tally):
    key: str = ""
    excerpt: str = ""
    images: str = ""  # as a `Draw` has them
    episodes: list[int] = field(default_factory=list)  # one for each time that it was drawn

    @property
    def solved(self) -> str:
        if not self.passes:
            return NEVER
        return ALWAYS if self.passes == self.attempts else SOMETIMES


@dataclass(frozen=True)
class Fall:
    """A `Fall` is an episode whose pass rate fell, at least in part because it drew prompts that are never solved."""

    episode: int
    episode_before: int
    rate_before: float
    rate: float
    rate_of_others: float
    drawn: int
    unsolved: list[PromptRecord]

    @property
    def failed_elsewhere(self) -> int:
        """Return how many of the prompts also failed in another episode, and so under other weights."""
        return sum(set(prompt.episodes) != {self.episode} for prompt in self.unsolved)


class PassRates:
    def __init__(self, run: Run, phase: str, pass_score: float, deadline: Deadline) -> None:
        self.pass_score = pass_score
        self._least = min(pass_score, float(np.float32(pass_score)))  # a reward of 0.7 is stored as 0.69999999
        self.draws: dict[int, list[Draw]] = {}
        self.of_kept_samples: list[int] = []  # the episodes of which only the kept samples are known
        for episode in deadline.until(range(run.last_episode, -1, -1)):
            draws = _stored(draws_file(run.path, phase, episode))
            if draws is None:
                draws = _of_samples(sample_file(run.path, phase, episode))
                self.of_kept_samples += [episode] if draws else []
            if run.history.task:
                draws = [draw for draw in draws if draw.task == run.history.task]
            if draws:
                self.draws[episode] = draws
        self.draws = dict(reversed(self.draws.items()))

    @cached_property
    def prompts(self) -> dict[str, PromptRecord]:
        prompts: dict[str, PromptRecord] = {}
        for episode, draws in self.draws.items():
            for draw in draws:
                if draw.key not in prompts:
                    prompts[draw.key] = PromptRecord(key=draw.key, excerpt=draw.excerpt, images=draw.images)
                prompt = prompts[draw.key]
                prompt.passes += self.passes(draw)
                prompt.attempts += len(draw.scores)
                prompt.episodes.append(episode)
        return prompts

    @cached_property
    def by_episode(self) -> dict[int, tuple[Tally, Tally]]:
        """Return each episode's tally over all its prompts, and over those that are not known to be unsolved."""
        tallies = {}
        for episode, draws in self.draws.items():
            passes = sum(map(self.passes, draws))
            attempts = sum(len(draw.scores) for draw in draws)
            in_vain = sum(len(draw.scores) for draw in draws if draw.key in self._unsolved)
            tallies[episode] = Tally(passes, attempts), Tally(passes, attempts - in_vain)
        return tallies

    def passes(self, draw: Draw) -> int:
        return sum([score is not None and score >= self._least for score in draw.scores])

    def draws_of(self, key: str) -> list[tuple[int, Draw]]:
        return [(episode, draw) for episode, draws in self.draws.items() for draw in draws if draw.key == key]

    def falls(self) -> list[Fall]:
        """Return the falls that would be `LEAST_EXPLAINED` smaller without the unsolved prompts, the largest first."""
        falls = []
        for (previous, (before, others_before)), (episode, (now, others)) in pairwise(self.by_episode.items()):
            fall = before.rate - now.rate
            if fall < LEAST_FALL or not others.attempts:
                continue
            if others_before.rate - others.rate <= fall * (1 - LEAST_EXPLAINED):
                keys = dict.fromkeys(draw.key for draw in self.draws[episode])
                unsolved = [self.prompts[key] for key in keys if key in self._unsolved]
                falls.append(Fall(episode, previous, before.rate, now.rate, others.rate, len(keys), unsolved))
        return sorted(falls, key=lambda fall: fall.rate - fall.rate_before)

    @cached_property
    def _unsolved(self) -> set[str]:
        return {key for key, prompt in self.prompts.items() if not prompt.passes and prompt.attempts >= FEWEST_ATTEMPTS}


def mean_score(draw: Draw) -> float | None:
    scores = [score for score in draw.scores if score is not None]
    return fmean(scores) if scores else None


@while_unchanged(FILES_CACHED)
def _stored(file: Path) -> list[Draw] | None:
    draws = read_draws(file)
    return None if draws is None else [draw for draw in draws if draw.scores]


@while_unchanged(FILES_CACHED)
def _of_samples(file: Path) -> list[Draw]:
    """Return the draws that the kept samples show, for an episode that an earlier release stored."""
    draws: dict[int, Draw] = {}
    for row, sample in samples_in(file).items():
        if "score" in sample and "finish_reason" in sample:
            group = sample.get("group_id", row)
            if group not in draws:
                draws[group] = draw_of(sample, [])
            draws[group].scores.append(sample["score"])
    return list(draws.values())
