"""This module runs a stage chunk by chunk on a model's replicas, and journals each chunk as it finishes."""

import logging
import math
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from conf.keys import with_settings
from conf.schema.setting import frozen
from flows.cluster.calls import Call, Lane
from flows.plan.steps import RunStep
from flows.process.errors import Halted, RunFailed, WorkerLost
from flows.runtime.steps.context import StepContext
from flows.store import durable
from flows.store.code import code_references
from stages.batch import Batch
from stages.engines.workload import groups_per_chunk
from stages.ops.call import Outcome
from stages.rewards.reward import Answers, Outage
from stages.worker.record_format import Chunk, Draft
from stages.worker.worker import StageCall, Worker

log = logging.getLogger("rota")


def stage_call(context: StepContext, step: RunStep, versions: range) -> StageCall:
    """Return the call of the step's stage. It names the user's code by its copies in the run directory."""
    stage, config, code = context.experience.graph[step.stage].stage, context.resources.config, context.resources.code
    named = {key: name for key, name in code_references(config).items() if key.startswith(("workflow.", "algorithm."))}
    config = frozen(with_settings(config, {key: code.get(name, name) for key, name in named.items()}))
    stage = replace(stage, op=code.get(stage.op, stage.op))
    return StageCall(stage, config, context.episode, context.schedule, versions)


def journal_outcome(context: StepContext, stage: str, rows: np.ndarray, result: Outcome | Draft) -> None:
    """Make a result durable, and only then let other stages build on it."""
    directory = context.resources.directory
    directory.require_still_there()  # or the journal would make a folder in its place
    try:
        if isinstance(result, Draft):
            record = directory.journal.commit(rows, result)
        else:
            record = directory.journal.write(context.experience.round, stage, rows, result)
    except TypeError as error:
        raise RunFailed(f"{context.title} failed: {error}") from error
    context.experience.add(stage, record)
    for warning in dict.fromkeys(record.outcome.warnings):
        log.warning("%s: %s%s", context.title, warning, context.data_note.replace("\n", " "))


@dataclass
class _Replica:
    ranks: range
    chunks: deque[np.ndarray]
    in_flight: list[tuple[np.ndarray, list[Call]]] = field(default_factory=list)


class Inference:
    """`Inference` begins each replica at its `first_chunk`. `answers` are the rewards from before an outage."""

    def __init__(
        self, context: StepContext, step: RunStep, answers: Answers | None = None, first_chunk: int = 0
    ) -> None:
        self._context, self._step, self._experience = context, step, context.experience
        placed = context.resources.plan.models[step.model]
        self._spec = spec = placed.spec
        versions = spec.sync_policy.to_read(context.schedule, context.episode, context.resources.first_version)
        self._call = replace(stage_call(context, step, versions), answers=answers)
        width = spec.replica_size if placed.slots else 1
        missing, size = self._experience.missing(step.stage), context.resources.config.runtime.chunk_size
        dealt = deal_chunks(self._experience.data, missing, placed.ranks // width, size, spec.sharded_forward)
        called = 1 if spec.in_server else width  # of a replica's ranks
        self._replicas = [
            _Replica(range(index * width, index * width + called), deque(chunks)) for index, chunks in enumerate(dealt)
        ]
        for replica in self._replicas:
            replica.chunks.rotate(-first_chunk)

    def run(self) -> list[Outage]:
        """Run the chunks. A replica stops at an outage or a loss, and the others finish before a loss is raised."""
        losses: list[WorkerLost] = []
        outages: list[Outage] = []
        while busy := [replica for replica in self._replicas if replica.chunks or replica.in_flight]:
            if not self._spec.sharded_forward or self._all_can_start(busy):
                for replica in busy:
                    self._send_chunks(replica)
            calls = [call for replica in busy for _, sent in replica.in_flight for call in sent]
            if not calls and self._context.peer_failed.is_set():
                raise Halted("the stage that it streams from has failed")
            self._context.waiter.some([call for call in calls if not call.future.done()] or calls)
            for replica in busy:
                try:
                    outages += self._collect_chunks(replica)
                except WorkerLost as lost:
                    if self._spec.sharded_forward:
                        raise
                    losses.append(lost)
                    replica.chunks.clear()
                    replica.in_flight.clear()
        if losses:
            raise WorkerLost.merged(losses)
        return outages

    def _all_can_start(self, replicas: list[_Replica]) -> bool:
        """Return whether a sharded forward can start. It is a collective, so every replica needs its chunk."""
        return all(not replica.in_flight and self._has_ready_chunk(replica) for replica in replicas)

    def _has_ready_chunk(self, replica: _Replica) -> bool:
        return bool(replica.chunks) and self._experience.ready(self._step.stage, replica.chunks[0])

    def _send_chunks(self, replica: _Replica) -> None:
        """Send a server all its chunks at once, since it batches for itself. Other engines get one at a time."""
        at_once, submit = self._spec.in_server, self._context.resources.submit
        lane: Lane = "parallel" if at_once else "compute"
        while self._has_ready_chunk(replica) and (at_once or not replica.in_flight):
            rows = replica.chunks.popleft()
            batch, call = self._experience.inputs(self._step.stage, rows), replace(self._call, chunk=self._chunk(rows))
            calls = [submit(self._step.model, rank, Worker.run, call, batch, lane=lane) for rank in replica.ranks]
            replica.in_flight.append((rows, calls))

    def _chunk(self, rows: np.ndarray) -> Chunk | None:
        if not len(rows):
            return None
        directory = self._context.resources.directory
        directory.require_still_there()
        chunk = directory.journal.chunk(self._experience.round, self._step.stage, rows)
        durable.make_folder(chunk.stem.parent)
        return chunk

    def _collect_chunks(self, replica: _Replica) -> list[Outage]:
        outages = []
        for entry in list(replica.in_flight):
            rows, calls = entry
            reports = [self._context.waiter.report(call) for call in calls if call.future.done()]
            if len(reports) < len(calls):
                continue
            replica.in_flight = [other for other in replica.in_flight if other is not entry]
            for call, report in zip(calls, reports, strict=True):
                self._context.count(call, report)
            if isinstance(reports[0].value, Outage):
                outages.append(reports[0].value)
                replica.chunks.clear()
            elif len(rows):
                journal_outcome(self._context, self._step.stage, rows, reports[0].value)
        return outages


def deal_chunks(
    batch: Batch, missing: np.ndarray, replicas: int, size: int, sharded_forward: bool
) -> list[list[np.ndarray]]:
    """Deal whole groups into each replica's chunks, by data and settings alone and never by timing.

    With a sharded forward each replica gets equally many chunks, some of them empty.
    """
    groups = batch.groups()
    per_chunk = groups_per_chunk(size, max(map(len, groups)))
    count = replicas * math.ceil(len(groups) / (replicas * per_chunk))
    parts = np.array_split(range(len(groups)), count)
    chunks = [np.concatenate([groups[index] for index in part]) for part in parts if len(part)]
    chunks = [rows[missing[rows]] for rows in chunks if missing[rows].any()]
    if sharded_forward:
        chunks += [np.zeros(0, np.int64)] * (-len(chunks) % replicas)
    return [chunks[replica::replicas] for replica in range(replicas)]
