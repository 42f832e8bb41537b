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
from flows.errors import Halted, Lost, RunFailed
from flows.steps.chunks import deal_chunks
from flows.steps.outages import KeptAnswers, OutageWait
from flows.steps.phase import Turn
from stages.call import Outcome, call_stage
from stages.rewards.outage import Answers, Outage
from stages.stage import Binding, Context

log = logging.getLogger("rota")


def run_stage(turn: Turn) -> None:
    board, ledger = turn.phase.board, turn.run.ledger
    stage = board.graph[str(turn.step.stage)].stage
    missing = board.missing(stage.name)
    if stage.trains and ledger.applied[stage.name] < turn.phase.episode:
        # An update is done only when the weights hold it, whatever the journal says.
        turn.facts |= {} if missing.any() else {"replayed": True}
        _update(turn, stage)
    elif not missing.any() or stage.trains:
        turn.facts["source"] = "journal"
    elif stage.model:
        turn.facts |= {} if missing.all() else {"rows_from_journal": int((~missing).sum())}
        is_callable = turn.run.plan.models[stage.model].spec.kind == "callable"
        (_score if is_callable else _infer)(turn, stage)
    else:
        _in_driver(turn, stage)
    if stage.model is None:
        ledger.states[_state_key(turn)] = board.records(stage.name)[0].outcome.state
    if turn.phase.name == "eval" and "score" in stage.writes.values() and missing.any():
        _require_some_score(turn, stage)


def _require_some_score(turn: Turn, stage: Binding) -> None:
    """As in training, one prompt may defeat a reward, but not all of them."""
    board = turn.phase.board
    scores = [record.outcome.batch["score"] for record in board.records(stage.name)]
    if len(board.data.groups()) > 1 and all(isinstance(one, np.ndarray) and np.isnan(one).all() for one in scores):
        warnings = [text for name in board.graph for record in board.records(name) for text in record.outcome.warnings]
        problem = f"{turn.waiter.what} failed: the reward is missing for all {len(board.data)} samples."
        raise RunFailed("\n".join([problem, *warnings[-1:]]))


def _keep(turn: Turn, rows: np.ndarray, outcome: Outcome) -> None:
    """Durable first: only then may another stage build on it."""
    phase, stage = turn.phase, str(turn.step.stage)
    turn.run.directory.require_still_there()  # or the journal would make a folder in its place
    try:
        record = turn.run.directory.journal.write(phase.episode, phase.name, stage, rows, outcome)
    except TypeError as error:
        raise RunFailed(f"{turn.waiter.what} failed: {error}") from error
    phase.board.add(stage, record)
    for warning in dict.fromkeys(outcome.warnings):
        log.warning("%s: %s%s", turn.waiter.what, warning, phase.data_note.replace("\n", " "))


def _state_key(turn: Turn) -> str:
    return f"{turn.phase.name}.{turn.step.stage}"


def _in_driver(turn: Turn, stage: Binding) -> None:
    """On a thread of its own, so that a stage that hangs cannot keep the run from ending."""
    phase, rows = turn.phase, np.arange(len(turn.phase.board.data))
    state = copy.deepcopy(turn.run.ledger.states.get(_state_key(turn), {}))
    context = Context(turn.run.config, phase.episode, phase.name, state=state)
    result: Future[Outcome] = Future()

    def call() -> None:
        try:
            result.set_result(call_stage(stage, phase.board.inputs(stage.name, rows), context))
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=call, name=stage.name, daemon=True)
    thread.start()
    try:
        while not wait([result], timeout=0.1).done:
            turn.waiter.some([])
    except Lost as late:
        frame = sys._current_frames().get(thread.ident or 0)
        raise RunFailed(f"{late}\n{''.join(traceback.format_stack(frame))}") from None
    if error := result.exception():
        trace = "" if isinstance(error, Refusal) else "".join(traceback.format_exception(error))
        raise RunFailed(f"{trace}\n{turn.waiter.what} failed in the driver: {type(error).__name__}: {error}")
    _keep(turn, rows, result.result())


def _update(turn: Turn, stage: Binding) -> None:
    phase, ledger, model = turn.phase, turn.run.ledger, str(stage.model)
    rows = np.arange(len(phase.board.data))
    batch = turn.run.crew.share(phase.board.inputs(stage.name, rows))
    versions = range(phase.episode - 1, phase.episode + 1)  # the second update of an episode follows the first
    # A replay keeps the learning rates that it had, even if the run has been made longer since.
    recorded = phase.board.records(stage.name)
    horizon = recorded[0].outcome.state if recorded else {"planned_episodes": turn.run.config.runtime.num_episode}
    args = (turn.run.shipped(stage), batch, phase.episode, phase.name, versions, horizon["planned_episodes"])
    outcomes = turn.finish(turn.to_all(model, "run", *args))
    ledger.applied[stage.name] = ledger.versions[model] = phase.episode
    if not recorded:
        _keep(turn, rows, replace(outcomes[0], state=horizon))


@dataclass
class _Replica:
    ranks: range
    chunks: deque[np.ndarray]
    flying: list[tuple[np.ndarray, list[Call]]] = field(default_factory=list)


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
        return len(kept.answers) + len(phase.board.records(stage.name))

    OutageWait(turn, str(stage.model), attempt, done).run()


def _infer(turn: Turn, stage: Binding, answers: Answers | None = None, first_chunk: int = 0) -> list[Outage]:
    """A lost replica costs only its own unfinished chunks: the others finish theirs before the loss is raised.

    A replica also stops at an outage. The next attempt begins at another chunk, in case that one was the cause.
    """
    board, placed = turn.phase.board, turn.run.plan.models[str(stage.model)]
    spec = placed.spec
    width = spec.tp_size if placed.slots else 1
    dealt = deal_chunks(
        board.data, board.missing(stage.name), placed.ranks // width, turn.run.config.runtime.chunk_size, spec.lockstep
    )
    replicas = [
        _Replica(range(index * width, index * width + (1 if spec.kind == "sglang" else width)), deque(chunks))
        for index, chunks in enumerate(dealt)
    ]
    for replica in replicas:
        replica.chunks.rotate(-first_chunk)
    losses: list[Lost] = []
    outages: list[Outage] = []
    while replicas := [replica for replica in replicas if replica.chunks or replica.flying]:
        if not spec.lockstep or _round_can_start(turn, stage, replicas):
            for replica in replicas:
                _send_chunks(turn, stage, replica, answers)
        calls = [call for replica in replicas for _, sent in replica.flying for call in sent]
        if not calls and turn.phase.errors:
            raise Halted("the stage that it streams from has failed")
        turn.waiter.some([call for call in calls if not call.future.done()] or calls)
        for replica in replicas:
            try:
                outages += _collect_chunks(turn, replica)
            except Lost as lost:
                if spec.lockstep:
                    raise
                losses.append(lost)
                replica.chunks.clear()
                replica.flying.clear()
    if losses:
        raise Lost.merged(losses)
    return outages


def _round_can_start(turn: Turn, stage: Binding, replicas: list[_Replica]) -> bool:
    """Replicas in lockstep start together, or one would wait in a collective for a chunk that may never come."""
    return not any(replica.flying or not turn.phase.board.ready(stage.name, replica.chunks[0]) for replica in replicas)


def _send_chunks(turn: Turn, stage: Binding, replica: _Replica, answers: Answers | None) -> None:
    """SGLang batches for itself, so it gets all its chunks at once. Other engines get one at a time, in order."""
    phase, model = turn.phase, str(stage.model)
    at_once = turn.run.plan.models[model].spec.kind == "sglang"
    while replica.chunks and (at_once or not replica.flying) and phase.board.ready(stage.name, replica.chunks[0]):
        rows = replica.chunks.popleft()
        args = (
            turn.run.shipped(stage),
            phase.board.inputs(stage.name, rows),
            phase.episode,
            phase.name,
            _versions(turn),
            turn.run.config.runtime.num_episode,
            answers,
        )
        calls = [
            turn.submit(model, rank, "run", *args, lane="parallel" if at_once else "compute") for rank in replica.ranks
        ]
        replica.flying.append((rows, calls))


def _collect_chunks(turn: Turn, replica: _Replica) -> list[Outage]:
    outages = []
    for entry in list(replica.flying):
        rows, calls = entry
        reports = [turn.waiter.report(call) for call in calls if call.future.done()]
        if len(reports) == len(calls):
            replica.flying = [other for other in replica.flying if other is not entry]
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
