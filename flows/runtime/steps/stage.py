"""`run` steps: a stage in the driver, on a trainer, or chunk by chunk on a model's replicas."""

import copy
import logging
import sys
import threading
import traceback
from collections import deque
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace

import numpy as np

from conf.errors import Refusal
from flows.cluster.calls import Call
from flows.process.errors import Halted, RunFailed, WorkerLost
from flows.runtime.steps.chunks import deal_chunks
from flows.runtime.steps.context import Turn
from flows.runtime.steps.outages import KeptAnswers, OutageWait
from stages.ops.call import Outcome, call_stage
from stages.rewards.outage import Answers, Outage
from stages.stage import Binding, Context

log = logging.getLogger("rota")


def run_stage(turn: Turn) -> None:
    experience, worker_state = turn.phase.experience, turn.run.worker_state
    stage = experience.graph[str(turn.step.stage)].stage
    missing = experience.missing(stage.name)
    if stage.trains and worker_state.applied[stage.name] < turn.phase.episode:
        # An update is done only when the weights hold it, whatever the journal says.
        turn.metadata |= {} if missing.any() else {"replayed": True}
        _update(turn, stage)
    elif not missing.any() or stage.trains:
        turn.metadata["source"] = "journal"
    elif stage.model:
        turn.metadata |= {} if missing.all() else {"rows_from_journal": int((~missing).sum())}
        is_callable = turn.run.plan.models[stage.model].spec.kind == "callable"
        (_score if is_callable else _infer)(turn, stage)
    else:
        _in_driver(turn, stage)
    if stage.model is None:
        worker_state.states[_state_key(turn)] = experience.records(stage.name)[0].outcome.state
    if turn.phase.name == "eval" and "score" in stage.writes.values() and missing.any():
        _require_some_score(turn, stage)


def _require_some_score(turn: Turn, stage: Binding) -> None:
    """As in training, one prompt may defeat a reward, but not all of them."""
    experience = turn.phase.experience
    scores = [record.outcome.batch["score"] for record in experience.records(stage.name)]
    if len(experience.data.groups()) > 1 and all(isinstance(one, np.ndarray) and np.isnan(one).all() for one in scores):
        warnings = [
            text for name in experience.graph for record in experience.records(name) for text in record.outcome.warnings
        ]
        problem = f"{turn.waiter.what} failed: the reward is missing for all {len(experience.data)} samples."
        raise RunFailed("\n".join([problem, *warnings[-1:]]))


def _keep(turn: Turn, rows: np.ndarray, outcome: Outcome) -> None:
    """Durable first: only then may another stage build on it."""
    phase, stage = turn.phase, str(turn.step.stage)
    turn.run.directory.require_still_there()  # or the journal would make a folder in its place
    try:
        record = turn.run.directory.journal.write(phase.episode, phase.name, stage, rows, outcome)
    except TypeError as error:
        raise RunFailed(f"{turn.waiter.what} failed: {error}") from error
    phase.experience.add(stage, record)
    for warning in dict.fromkeys(outcome.warnings):
        log.warning("%s: %s%s", turn.waiter.what, warning, phase.data_note.replace("\n", " "))


def _state_key(turn: Turn) -> str:
    return f"{turn.phase.name}.{turn.step.stage}"


def _in_driver(turn: Turn, stage: Binding) -> None:
    """On a thread of its own, so that a stage that hangs cannot keep the run from ending."""
    phase, rows = turn.phase, np.arange(len(turn.phase.experience.data))
    state = copy.deepcopy(turn.run.worker_state.states.get(_state_key(turn), {}))
    context = Context(turn.run.config, phase.episode, phase.name, state=state)
    result: Future[Outcome] = Future()

    def call() -> None:
        try:
            result.set_result(call_stage(stage, phase.experience.inputs(stage.name, rows), context))
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=call, name=stage.name, daemon=True)
    thread.start()
    try:
        while not wait([result], timeout=0.1).done:
            turn.waiter.some([])
    except WorkerLost as late:
        frame = sys._current_frames().get(thread.ident or 0)
        raise RunFailed(f"{late}\n{''.join(traceback.format_stack(frame))}") from None
    if error := result.exception():
        trace = "" if isinstance(error, Refusal) else "".join(traceback.format_exception(error))
        raise RunFailed(f"{trace}\n{turn.waiter.what} failed in the driver: {type(error).__name__}: {error}")
    _keep(turn, rows, result.result())


def _update(turn: Turn, stage: Binding) -> None:
    phase, worker_state, model = turn.phase, turn.run.worker_state, str(stage.model)
    rows = np.arange(len(phase.experience.data))
    batch = turn.run.workers.share(phase.experience.inputs(stage.name, rows))
    versions = range(phase.episode - 1, phase.episode + 1)  # the second update of an episode follows the first
    # A replay keeps the learning rates that it had, even if the run has been made longer since.
    recorded = phase.experience.records(stage.name)
    horizon = recorded[0].outcome.state if recorded else {"planned_episodes": turn.run.config.runtime.num_episode}
    args = (turn.run.shipped(stage), batch, phase.episode, phase.name, versions, horizon["planned_episodes"])
    outcomes = turn.finish(turn.to_all(model, "run", *args))
    worker_state.applied[stage.name] = worker_state.versions[model] = phase.episode
    if not recorded:
        _keep(turn, rows, replace(outcomes[0], state=horizon))


@dataclass
class _Replica:
    ranks: range
    chunks: deque[np.ndarray]
    in_flight: list[tuple[np.ndarray, list[Call]]] = field(default_factory=list)


def _score(turn: Turn, stage: Binding) -> None:
    """With a function or a service, which may be away for a while."""
    phase = turn.phase
    kept = KeptAnswers(turn.run.directory.journal, phase.episode, phase.name, stage.name)

    def attempt(earlier_attempts: int) -> Outage | None:
        outages = _infer(turn, stage, kept.answers, first_chunk=earlier_attempts)
        for outage in outages:
            kept.add(outage.answers)
        return outages[0] if outages else None

    def done() -> int:
        return len(kept.answers) + len(phase.experience.records(stage.name))

    OutageWait(turn, str(stage.model), attempt, done).run()


def _infer(turn: Turn, stage: Binding, answers: Answers | None = None, first_chunk: int = 0) -> list[Outage]:
    """A lost replica costs only its own unfinished chunks: the others finish theirs before the loss is raised.

    A replica also stops at an outage. The next attempt begins at another chunk, in case that one was the cause.
    """
    experience, placed = turn.phase.experience, turn.run.plan.models[str(stage.model)]
    spec = placed.spec
    width = spec.tp_size if placed.slots else 1
    dealt = deal_chunks(
        experience.data,
        experience.missing(stage.name),
        placed.ranks // width,
        turn.run.config.runtime.chunk_size,
        spec.sharded_forward,
    )
    replicas = [
        _Replica(range(index * width, index * width + (1 if spec.kind == "sglang" else width)), deque(chunks))
        for index, chunks in enumerate(dealt)
    ]
    for replica in replicas:
        replica.chunks.rotate(-first_chunk)
    losses: list[WorkerLost] = []
    outages: list[Outage] = []
    while replicas := [replica for replica in replicas if replica.chunks or replica.in_flight]:
        if not spec.sharded_forward or _round_can_start(turn, stage, replicas):
            for replica in replicas:
                _send_chunks(turn, stage, replica, answers)
        calls = [call for replica in replicas for _, sent in replica.in_flight for call in sent]
        if not calls and turn.phase.errors:
            raise Halted("the stage that it streams from has failed")
        turn.waiter.some([call for call in calls if not call.future.done()] or calls)
        for replica in replicas:
            try:
                outages += _collect_chunks(turn, replica)
            except WorkerLost as lost:
                if spec.sharded_forward:
                    raise
                losses.append(lost)
                replica.chunks.clear()
                replica.in_flight.clear()
    if losses:
        raise WorkerLost.merged(losses)
    return outages


def _round_can_start(turn: Turn, stage: Binding, replicas: list[_Replica]) -> bool:
    """Replicas with a sharded forward start together, or one would wait in a collective for a chunk that may never come."""
    return not any(
        replica.in_flight or not turn.phase.experience.ready(stage.name, replica.chunks[0]) for replica in replicas
    )


def _send_chunks(turn: Turn, stage: Binding, replica: _Replica, answers: Answers | None) -> None:
    """SGLang batches for itself, so it gets all its chunks at once. Other engines get one at a time, in order."""
    phase, model = turn.phase, str(stage.model)
    at_once = turn.run.plan.models[model].spec.kind == "sglang"
    while (
        replica.chunks and (at_once or not replica.in_flight) and phase.experience.ready(stage.name, replica.chunks[0])
    ):
        rows = replica.chunks.popleft()
        args = (
            turn.run.shipped(stage),
            phase.experience.inputs(stage.name, rows),
            phase.episode,
            phase.name,
            _versions(turn),
            turn.run.config.runtime.num_episode,
            answers,
        )
        calls = [
            turn.submit(model, rank, "run", *args, lane="parallel" if at_once else "compute") for rank in replica.ranks
        ]
        replica.in_flight.append((rows, calls))


def _collect_chunks(turn: Turn, replica: _Replica) -> list[Outage]:
    outages = []
    for entry in list(replica.in_flight):
        rows, calls = entry
        reports = [turn.waiter.report(call) for call in calls if call.future.done()]
        if len(reports) == len(calls):
            replica.in_flight = [other for other in replica.in_flight if other is not entry]
            for call, report in zip(calls, reports, strict=True):
                turn.count(call, report)
            if isinstance(reports[0].value, Outage):
                outages.append(reports[0].value)
                replica.chunks.clear()
            elif len(rows):
                _keep(turn, rows, reports[0].value)
    return outages


def _versions(turn: Turn) -> range:
    """The weights that a reader must hold. They follow from the episode, so a sync that was missed shows."""
    spec = turn.run.plan.models[str(turn.step.model)].spec
    if spec.kind != "trainer" and not spec.source:
        return range(1)
    training = turn.phase.name == "train"
    newest = turn.phase.episode - 1 if training else turn.phase.episode
    may_lag = spec.source and (training or not spec.generates)
    return range(newest - newest % spec.settings.sync_frequency if may_lag else newest, newest + 1)
