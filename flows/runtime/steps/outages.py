"""This module waits for a reward that cannot be reached, and keeps the answers that it gave for unfinished chunks."""

import logging
import time
from itertools import count

import numpy as np

from flows.plan.steps import RunStep
from flows.process.errors import RunFailed
from flows.runtime.experience import Experience
from flows.runtime.steps.context import StepContext
from flows.runtime.steps.inference import Inference
from flows.store.journal import ANSWERS, Journal, Record, Round
from stages.batch import Batch
from stages.ops.call import Outcome
from stages.ops.failures import is_failure
from stages.ops.registry import built_in_ops
from stages.ops.reward import score
from stages.processes.failures import OutageReminder, back_off_s
from stages.rewards.reward import Answer, Answers, samples_of
from stages.stage import Binding

log = logging.getLogger("rota")


def score_through_outages(context: StepContext, step: RunStep) -> None:
    """Score until an attempt meets no outage. Each attempt begins at another chunk, in case one is the cause."""
    kept = KeptAnswers(context.resources.directory.journal, context.experience.round, step.stage)
    settings, setting = context.resources.config.models[step.model], f"models.{step.model}.call.outage_wait_s"
    reminder, reward = OutageReminder(setting), f"{context.title}: '{step.model}'"
    began, deadline, done_before, failures = 0.0, 0.0, -1, 0
    for attempt in count():
        outages = Inference(context, step, kept.answers, first_chunk=attempt).run()
        if not outages:
            break
        for outage in outages:
            kept.add(outage.answers)
        began = began or time.monotonic()
        done = len(kept.answers) + len(context.experience.records(step.stage))
        if done != done_before:  # the time limit starts anew, since a service that is only overloaded gets there
            deadline, done_before, failures = time.monotonic() + settings.call.outage_wait_s, done, 0
        outage, left_s = outages[0], deadline - time.monotonic()
        if left_s <= 0:
            advice = "\nIf the error is a sample's own, catch it in the function and return None."
            raise RunFailed(
                f"{reward} gave no answer for {settings.call.outage_wait_s:g} s ({setting}).\n{outage.reason}\n"
                "No sample counts as failed for this, and a resume scores those that are missing."
                + (advice if settings.function else "")
            )
        failures += 1
        reminder.remind(f"{reward} is away or overloaded", outage.reason, left_s)
        context.pause(min(back_off_s(failures, outage.retry_after_s), left_s))
    if began:
        log.info("%s answers again, after %.0f s.", reward, time.monotonic() - began)


class KeptAnswers:
    """`KeptAnswers` journals answers beside the stage's chunks, so that an interruption does not change a chunk."""

    def __init__(self, journal: Journal, key: Round, stage: str) -> None:
        self._journal, self._place = journal, (key, f"{stage}{ANSWERS}")
        self.answers: Answers = {}
        for record in journal.read(*self._place):
            self.answers |= record.outcome.state

    def add(self, answers: Answers) -> None:
        if answers:
            self._journal.write(*self._place, np.zeros(1, np.int64), Outcome(Batch({}), state=answers))
            self.answers = self.answers | answers


def reopen_failures(experience: Experience, journal: Journal, stages: list[Binding]) -> set[str]:
    """Drop the chunks in which a reward is missing, keep their other answers, and return those chunks' stages."""
    failed = [(stage, record) for stage in stages for record in experience.records(stage.name) if _has_failures(record)]
    for stage, record in failed:
        if built_in_ops().get(stage.op) is score:  # another op may write something else than the reward's answer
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
