"""Waits for a reward that cannot be reached, and keeps the answers that it has given for unfinished chunks."""

import logging
import time
from collections.abc import Callable

import numpy as np
from tenacity import RetryCallState, Retrying, retry_if_result, stop_after_delay, wait_exponential

from flows.plan.steps import RunStep
from flows.process.errors import RunFailed
from flows.runtime.experience import Experience
from flows.runtime.steps.context import StepContext
from flows.runtime.steps.inference import Inference
from flows.store.journal import ANSWERS, Journal, Record, Round
from stages.batch import Batch
from stages.ops.call import Outcome
from stages.ops.failures import is_failure
from stages.rewards.outage import Answers, Outage
from stages.rewards.samples import Answer, samples_of
from stages.stage import Binding

BACK_OFF = wait_exponential(multiplier=0.5, max=10)
REMINDER_S = 60
log = logging.getLogger("rota")


def score_through_outages(context: StepContext, step: RunStep) -> None:
    """Each attempt begins at another chunk, in case one of them is the cause."""
    kept = KeptAnswers(context.resources.directory.journal, context.experience.round, step.stage)

    def attempt(earlier_attempts: int) -> Outage | None:
        outages = Inference(context, step, kept.answers, first_chunk=earlier_attempts).run()
        for outage in outages:
            kept.add(outage.answers)
        return outages[0] if outages else None

    def done() -> int:
        return len(kept.answers) + len(context.experience.records(step.stage))

    OutageWait(context, step.model, attempt, done).run()


class KeptAnswers:
    """They are journalled beside the stage's chunks, so that a chunk is the same whether or not it was interrupted."""

    def __init__(self, journal: Journal, key: Round, stage: str) -> None:
        self._journal, self._place = journal, (key, f"{stage}{ANSWERS}")
        self.answers: Answers = {}
        for record in journal.read(*self._place):
            self.answers |= record.outcome.state

    def add(self, answers: Answers) -> None:
        if answers:
            self._journal.write(*self._place, np.zeros(1, np.int64), Outcome(Batch({}), state=answers))
            self.answers = self.answers | answers


class OutageWait:
    """Calls `attempt` with the number of attempts before it, until one meets no outage."""

    def __init__(
        self, context: StepContext, model: str, attempt: Callable[[int], Outage | None], done: Callable[[], int]
    ) -> None:
        self._context, self._model, self._attempt, self._done = context, model, attempt, done
        self._settings = context.resources.config.models[model]
        self._attempts, self._told_at = 0, 0.0

    def run(self) -> None:
        outage, began = self._try(), time.monotonic()
        if not outage:
            return
        while outage:
            outage = self._until_progress(outage)
        seconds = time.monotonic() - began
        log.info("%s: '%s' answers again, after %.0f s.", self._context.title, self._model, seconds)

    def _until_progress(self, outage: Outage) -> Outage | None:
        """The time limit starts anew with each answer, since a service that is only overloaded gets there."""
        before, limit_s = self._done(), self._settings.call.outage_wait_s
        pending: list[Outage | None] = [outage]
        retrying = Retrying(
            retry=retry_if_result(lambda result: bool(result) and self._done() == before),
            wait=self._pause,
            stop=stop_after_delay(limit_s),
            before_sleep=self._tell,
            sleep=self._context.pause,
            retry_error_callback=self._give_up,
        )
        return retrying(lambda: pending.pop() if pending else self._try())

    def _try(self) -> Outage | None:
        self._attempts += 1
        return self._attempt(self._attempts - 1)

    def _pause(self, state: RetryCallState) -> float:
        left_s = self._settings.call.outage_wait_s - (state.seconds_since_start or 0)
        return max(min(max(BACK_OFF(state), _outage_of(state).retry_after_s), left_s), 0)

    def _tell(self, state: RetryCallState) -> None:
        if not self._told_at or time.monotonic() - self._told_at >= REMINDER_S:
            self._told_at = time.monotonic()
            left_s = self._settings.call.outage_wait_s - (state.seconds_since_start or 0)
            log.warning(
                "%s: '%s' is away or overloaded. Waiting for it and retrying for up to %.0f s more "
                "(models.%s.call.outage_wait_s). %s",
                *(self._context.title, self._model, left_s, self._model, _outage_of(state).reason),
            )

    def _give_up(self, state: RetryCallState) -> None:
        outage, limit_s = _outage_of(state), self._settings.call.outage_wait_s
        what = f"gave no answer for {limit_s:g} s (models.{self._model}.call.outage_wait_s)"
        lines = [
            f"{self._context.title}: '{self._model}' {what}.",
            outage.reason,
            "No sample counts as failed for this, and a resume scores those that are missing.",
        ]
        if self._settings.function:
            lines.append("If the error is a sample's own, catch it in the function and return None.")
        raise RunFailed("\n".join(lines))


def _outage_of(state: RetryCallState) -> Outage:
    assert state.outcome
    outage: Outage = state.outcome.result()
    return outage


def reopen_failures(experience: Experience, journal: Journal, stages: list[Binding]) -> set[str]:
    """Drops the chunks in which a reward is missing, and keeps their other answers. Gives those chunks' stages."""
    failed = [(stage, record) for stage in stages for record in experience.records(stage.name) if _has_failures(record)]
    for stage, record in failed:
        if stage.op == "score":  # another op may write something else than the reward's answer
            inputs = experience.inputs(stage.name, record.rows)
            samples = samples_of(Batch({own: inputs[column] for own, column in stage.reads.items()}))
            scores = record.outcome.batch[stage.writes["score"]]
            extras = record.outcome.state.get("extras") or [{}] * len(samples)
            answers = {
                samples[row][0]: Answer(float(scores[row]), extras=extras[row]).stored()
                for row in np.flatnonzero(~is_failure(scores))
            }
            KeptAnswers(journal, experience.round, stage.name).add(answers)
        record.discard()
    return {stage.name for stage, _ in failed}


def _has_failures(record: Record) -> bool:
    columns = [column for column in record.outcome.batch.columns.values() if isinstance(column, np.ndarray)]
    return any(column.dtype.kind == "f" and (np.isnan(column) & is_failure(column)).any() for column in columns)
