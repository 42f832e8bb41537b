"""A `run` step is a stage in the driver, an update on a trainer, or inference on a model's replicas."""

import copy
import sys
import threading
import traceback
from concurrent.futures import wait
from dataclasses import replace

import numpy as np

from conf.errors import Refusal
from flows.plan.steps import DriverStep, RunStep
from flows.process.errors import RunFailed, WorkerLost
from flows.process.threads import in_thread
from flows.runtime.steps.context import StepContext, state_key
from flows.runtime.steps.inference import Inference, journal_outcome, stage_call
from flows.runtime.steps.outages import score_through_outages
from stages.batch import TASK, Batch
from stages.ops.call import Outcome, call_stage
from stages.ops.failures import NOT_APPLICABLE, is_failure
from stages.ops.reward import shows_a_bug
from stages.stage import Context
from stages.worker.worker import Worker, trace_and_text


def run_stage(context: StepContext, step: RunStep | DriverStep) -> None:
    experience, state = context.experience, context.resources.state
    if step.stage not in experience.graph:  # it is another held-out set's, or is newer than the replayed episode
        context.notes["source"] = "journal"
        return
    if not len(experience.data):  # a round that finished no group, or an episode that kept none
        _skip(context, step)
        return
    missing = experience.missing(step.stage)
    if isinstance(step, DriverStep):
        _in_driver(context, step)
    elif step.trains and state.applied[step.stage] < context.episode:
        _update(context, step)  # it is done only when the weights hold it, whatever the journal says
    elif step.trains or not missing.any():
        context.notes["source"] = "journal"
    else:
        if not missing.all():
            context.notes["rows_from_journal"] = int((~missing).sum())
        _pass_over_other_tasks(context, step)
        if context.resources.plan.models[step.model].spec.is_callable:
            score_through_outages(context, step)
        elif experience.graph[step.stage].stage.role == "conversation":
            from flows.runtime.steps.conversations import Conversations  # it imports a web server

            Conversations(context, step).run()
        else:
            Inference(context, step).run()
    writes_scores = "score" in experience.graph[step.stage].stage.writes.values()
    if context.schedule == "eval" and writes_scores and missing.any():
        _require_some_score(context, step.stage)


def _pass_over_other_tasks(context: StepContext, step: RunStep) -> None:
    """Journal that a reward does not apply to the rows of the tasks that lack it, so that it never sees them."""
    experience = context.experience
    stage = experience.graph[step.stage].stage
    if not stage.tasks:
        return
    rows = np.flatnonzero(experience.missing(step.stage) & ~np.isin(experience.data[TASK], stage.tasks))
    if len(rows):
        columns = {column: np.full(len(rows), NOT_APPLICABLE) for column in stage.writes.values()}
        journal_outcome(context, step.stage, rows, Outcome(Batch(columns)))


def _skip(context: StepContext, step: RunStep | DriverStep) -> None:
    context.notes["skipped"] = True
    state = context.resources.state
    if isinstance(step, RunStep) and step.trains and state.applied[step.stage] < context.episode:
        context.call_all(step.model, Worker.skip_update, context.episode)
        state.applied[step.stage] = state.versions[step.model] = context.episode


def _in_driver(context: StepContext, step: DriverStep) -> None:
    experience, states = context.experience, context.resources.stage_states
    key = state_key("train" if context.schedule == "train" else experience.round.phase, step.stage)
    if experience.missing(step.stage).any():
        config, changed, state = context.resources.config, context.resources.changed, copy.deepcopy(states.get(key, {}))
        given: Context = Context(config, context.episode, context.schedule, state=state, changed=changed)
        journal_outcome(context, step.stage, experience.all_rows, _call_here(context, step, given))
    else:
        context.notes["source"] = "journal"
    states[key] = experience.state_after(step.stage)


def _call_here(context: StepContext, step: DriverStep, stage_context: Context) -> Outcome:
    """Call the stage on a thread of its own, so that one that hangs meets the step's deadline."""
    experience, threads = context.experience, []

    def call() -> Outcome:
        threads.append(threading.get_ident())
        batch = experience.inputs(step.stage, experience.all_rows)
        return call_stage(experience.graph[step.stage].stage, batch, stage_context)

    result = in_thread(step.stage, call)
    try:
        while not wait([result], timeout=0.1).done:
            context.waiter.some([])
    except WorkerLost as late:
        stack = traceback.format_stack(sys._current_frames().get(threads[0]))
        raise RunFailed(f"{late}\n{''.join(stack)}") from None
    if error := result.exception():
        trace, message = trace_and_text(error, context.resources.config)
        shown = "" if isinstance(error, Refusal) else trace
        raise RunFailed(f"{shown}\n{context.title} failed in the driver: {type(error).__name__}: {message}")
    outcome: Outcome = result.result()
    return outcome


def _update(context: StepContext, step: RunStep) -> None:
    resources, experience = context.resources, context.experience
    batch = resources.workers.share(experience.inputs(step.stage, experience.all_rows))
    is_replay = bool(experience.records(step.stage))
    if is_replay:  # it keeps the learning rates that it had, even if the run has been made longer since
        context.notes["replayed"] = True
        horizon = experience.state_after(step.stage)
    else:
        horizon = {"planned_episodes": resources.config.runtime.num_episode}
    versions = resources.plan.models[step.model].spec.sync_policy.to_update(context.episode)
    call = replace(stage_call(context, step, versions), planned_episodes=horizon["planned_episodes"])
    if resources.steps_changed:
        call = replace(call, episodes_left=call.planned_episodes - context.episode + 1)
    outcome, *_ = context.call_all(step.model, Worker.run, call, batch)
    resources.state.applied[step.stage] = resources.state.versions[step.model] = context.episode
    if not is_replay:
        assert isinstance(outcome, Outcome)
        journal_outcome(context, step.stage, experience.all_rows, replace(outcome, state=horizon))


def _require_some_score(context: StepContext, stage: str) -> None:
    """Stop the run if an evaluation has no reward at all, as an episode of training would."""
    experience = context.experience
    scores = [record.outcome.batch["score"] for record in experience.records(stage)]
    if not all(isinstance(chunk, np.ndarray) for chunk in scores):
        return
    joined = np.concatenate(scores)
    # Distillation needs no reward, but an evaluation alone has no result without one.
    all_missing = is_failure(joined).all() or not (context.resources.plan.trains or np.isfinite(joined).any())
    if all_missing and shows_a_bug(experience.data, context.episode):
        records = [record for name in experience.graph for record in experience.records(name)]
        warnings = [text for record in records for text in record.outcome.warnings]
        problem = f"{context.title} failed: the reward is missing for all {len(experience.data)} samples."
        raise RunFailed("\n".join([problem, *warnings[-1:]]))
