"""A `CallableEngine` is the engine of a reward that is a function or a service."""

import random
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, TypeVar

import numpy as np

from conf.schema import Config
from stages.batch import Batch
from stages.engines.base import Engine, ModelSpec, RankContext
from stages.ops.failures import NOT_APPLICABLE
from stages.ops.reward import Extras
from stages.processes.failures import shortened
from stages.processes.local import LocalRunner
from stages.processes.session import MakeRunner
from stages.rewards.pool import NOT_SENT, RewardPool
from stages.rewards.ranking import ALONE
from stages.rewards.reward import Answer, Answers, Outage, Sample, TrainerState, samples_of
from stages.stage import Context

PROMPTS_TO_GIVE_UP = 16  # for a reward that has not worked once
LONGEST_LINE = 1000
Result = TypeVar("Result")
Groups = list[list[int]]  # the rows of one call, group by group


class RewardAlwaysFails(RuntimeError):
    """So many samples in a row had no reward that the fault is the reward's, not theirs."""


class Unranked:
    """`Unranked` counts the groups that a judge could not rank, and stops a run in which it never can."""

    def __init__(self, judge: str) -> None:
        self.has_ranked = False
        self._judge, self._count, self._unsaid = judge, 0, list[str]()

    def add(self, cause: str) -> None:
        self._count += 1
        self._unsaid.append(cause)
        if self._count >= PROMPTS_TO_GIVE_UP and not self.has_ranked:
            raise RewardAlwaysFails(
                f"'{self._judge}' has ranked none of {self._count} groups. The last: {cause}\n"
                f"Give it more room or another model, or set models.{self._judge}.judge.group=false."
            )

    def warn(self, context: Context[Any]) -> None:
        causes, self._unsaid = self._unsaid, []
        if causes:
            context.warn(f"'{self._judge}' judged {len(causes)} of the groups one response at a time: {causes[-1]}")


class CallableEngine(Engine):
    def __init__(
        self, spec: ModelSpec, rank_context: RankContext, config: Config, make_runner: MakeRunner = LocalRunner
    ) -> None:
        super().__init__(spec, rank_context)
        self.last_error = ""  # one line on the newest failure
        self._failures_in_a_row, self._has_worked = 0, False
        self._known: Answers = {}
        self._new: Answers = {}
        self._outage: Outage | None = None
        self._state = TrainerState()
        self._config = config
        self._ranks = spec.settings.judge.group  # whether a call of the judge takes a whole group
        self._unranked = Unranked(spec.name)
        self.on_failure: Callable[[int, str], None] | None = None  # gets a failed sample's id and its whole error
        self._pool = RewardPool(spec.name, spec.settings, config, make_runner)

    def unless_away(self, stage: Callable[[], Result], known: Answers) -> Result | Outage:
        """Call a stage that uses `scores`. Return an `Outage` unless the reward was reached for every sample."""
        self._known, self._new, self._outage = known, {}, None
        failures_before = self._failures_in_a_row
        try:
            result = stage()
        except Exception:
            if not self._outage:
                raise
        if self._outage:
            self._failures_in_a_row = failures_before  # the chunk comes again
        return self._outage or result

    def scores(self, batch: Batch) -> np.ndarray:
        return _as_scores(self._answers(batch))

    def scores_and_extras(self, batch: Batch, context: Context[Any]) -> tuple[np.ndarray, list[Extras]]:
        self._state = TrainerState.at(context.config, context.episode, context.phase)
        # A place within a group says nothing about progress from one evaluation to the next.
        self._ranks = self.spec.settings.judge.group and context.phase == "train"
        answers = self._answers(batch)
        self._unranked.warn(context)
        return _as_scores(answers), [answer.extras for answer in answers]

    def close(self) -> None:
        self._pool.close()

    def _answers(self, batch: Batch) -> list[Answer]:
        keyed = samples_of(batch)
        keys, samples = [key for key, _ in keyed], [sample for _, sample in keyed]
        answers = {row: Answer.from_stored(self._known[key]) for row, key in enumerate(keys) if key in self._known}
        wanted, calls = [], self._calls(batch)
        if self._ranks:
            calls = [call for (group,) in calls for call in _calls_to_finish(group, answers)]
        for groups in calls:
            if not all(row in answers for row in _rows(groups)):
                wanted.append(groups)
            elif not self._pool.control:
                self._pool.control = [samples[row] for row in groups[0]]
        if answers:
            self._failures_in_a_row, self._has_worked = 0, True
            self._unranked.has_ranked |= any(answer.extras.get(ALONE) is False for answer in answers.values())
        if self._pool.was_unreached:  # the first samples may be what the service fails on
            random.Random().shuffle(wanted)
        for row, answer in self._ask(wanted, samples):
            if row not in answers:
                answers[row] = answer
                self._note(keys[row], answer)
                if self.on_failure and answer.error and answer.cause == "sample":
                    self.on_failure(int(batch["sample_id"][row]), answer.error)
                if not self._outage:
                    self._count(answer)
        return [answers[row] for row in range(len(batch))]

    def _calls(self, batch: Batch) -> list[Groups]:
        """Split the batch into calls: whole groups up to `call.batch_size` for a batch function, else samples."""
        singles = [[row] for row in range(len(batch))]
        if not self._ranks and (self.spec.settings.judge.group or not self._pool.batched):
            return [[group] for group in singles]
        groups = [rows.tolist() for rows in batch.groups()] if "group_id" in batch else singles
        if self._ranks:
            return [[group] for group in groups]
        count = max(self.spec.settings.call.batch_size // max(map(len, groups), default=1), 1)
        return [groups[start : start + count] for start in range(0, len(groups), count)]

    def _ask(self, calls: list[Groups], samples: list[Sample]) -> Iterator[tuple[int, Answer]]:
        """Yield each row's answer. A batch that fails is asked again by group, so one bad row costs only its group.

        A group that a judge cannot rank is asked again by response. If the whole group went without a reward, the
        response that is the cause would escape its place below the others.
        """
        again: list[Groups] = []
        asked = [[samples[row] for row in _rows(groups)] for groups in calls]
        with closing(self._pool.answers(asked, self._state)) as replies:
            for groups, answers in zip(calls, replies, strict=True):
                has_failed = all(answer.error and answer.cause == "sample" for answer in answers)
                if has_failed and len(groups) > 1:
                    again += [[group] for group in groups]
                elif has_failed and self._ranks and len(answers) > 1:
                    self._unranked.add(_last_line(answers[0]))
                    again += [[[row]] for row in groups[0]]
                else:
                    self._unranked.has_ranked |= answers[0].extras.get(ALONE) is False
                    yield from zip(_rows(groups), answers, strict=True)
        if again:
            yield from self._ask(again, samples)

    def _note(self, key: str, answer: Answer) -> None:
        if not answer.error:
            self._new[key] = answer.stored()
        elif answer is not NOT_SENT:
            self.last_error = _last_line(answer)
        if answer.cause != "sample":
            self._outage = self._outage or Outage("", self._new)
            self._outage.retry_after_s = max(self._outage.retry_after_s, answer.retry_after_s)
            if answer is not NOT_SENT:
                self._outage.reason = self.last_error

    def _count(self, answer: Answer) -> None:
        """Count failures across calls, because a chunk may hold a single row."""
        if not answer.error:
            self._failures_in_a_row, self._has_worked = 0, True
            return
        self._failures_in_a_row += 1
        config = self._config
        group, limit = config.workflow.samples_per_prompt, config.runtime.sample_per_episode
        if not self._has_worked:
            limit = min(limit, PROMPTS_TO_GIVE_UP * group)
        if self._failures_in_a_row >= max(limit, 2 * group):
            count, self._failures_in_a_row = self._failures_in_a_row, 0
            raise RewardAlwaysFails(f"'{self.spec.name}' failed on {count} samples in a row. The last:\n{answer.error}")


def _calls_to_finish(group: list[int], answers: dict[int, Answer]) -> list[Groups]:
    """Return the calls for a group that a judge ranks, and drop the `answers` that those calls cannot be set beside."""
    known = [row for row in group if row in answers]
    if len(known) in (0, len(group)):
        return [[group]]
    if all(answers[row].extras.get(ALONE) for row in known):
        return [[[row]] for row in group]
    for row in known:  # they were compared with other responses than the group has now
        del answers[row]
    return [[group]]


def _last_line(failure: Answer) -> str:
    return shortened(failure.error.strip().splitlines()[-1], LONGEST_LINE)


def _rows(groups: Groups) -> list[int]:
    return [row for group in groups for row in group]


def _as_scores(answers: list[Answer]) -> np.ndarray:
    scores = np.array([answer.score for answer in answers], dtype=np.float32)
    has_no_error = np.array([not answer.error for answer in answers], dtype=bool)
    return np.where(np.isnan(scores) & has_no_error, NOT_APPLICABLE, scores)
