"""One round: the plan's rollout steps, on new prompts and on the responses that are not finished."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from flows.plan.compiler.rounds import part_of
from flows.plan.steps import Step
from flows.plan.types import Graph, Rounds
from flows.runtime.experience import Experience
from flows.runtime.extras import extras_as_columns
from flows.runtime.rounds.groups import continued, joined, split, unfinished_rows, with_empty_responses
from flows.runtime.schedule_run import ScheduleRun
from flows.store.journal import Record, Round
from stages.batch import Batch, Ragged
from stages.engines.inputs import ALLOWED
from stages.ops.generate import BEGUN

Recall = Callable[[Round, Graph, Batch], Experience]


class RoundRun:
    def __init__(self, schedule: ScheduleRun, key: Round, graph: Graph, rounds: Rounds, recall: Recall) -> None:
        self._schedule, self._key, self._graph, self._rounds, self._recall = schedule, key, graph, rounds, recall
        self.records: dict[str, list[Record]] = {}  # by stage

    def run(self, prompts: Batch, begun: Batch) -> tuple[Batch, Batch]:
        """Gives the groups that it finished, with every stage's columns, and those that are still only begun."""
        steps = self._schedule.resources.plan.parts.rollout
        if not self._rounds.tokens_per_round:
            return self._perform(steps, prompts), begun
        generation = self._graph[self._rounds.generation].stage
        at = [step.id for step in steps].index(generation.name)
        prompts = self._perform(steps[:at], prompts)
        rows = joined(begun, with_empty_responses(prompts, generation))
        unfinished = unfinished_rows(rows, generation)[::-1]  # new groups first, so that no chunk parts their rows
        waiting = np.setdiff1d(np.arange(len(begun)), unfinished_rows(begun, generation))  # for their group's others
        rows = joined(self._continue(steps[at], rows.select(unfinished)), begun.select(waiting))
        begun, finished = split(rows, rows["group_id"][unfinished_rows(rows, generation)])
        return self._perform(steps[at + 1 :], finished), begun

    def _continue(self, step: Step, rows: Batch) -> Batch:
        graph = part_of(self._graph, [step.id])
        generation = graph[step.id].stage
        graph[step.id] = replace(graph[step.id], stage=replace(generation, reads=generation.reads | {BEGUN: BEGUN}))
        # A chunk holds so many groups. Most begun ones have few rows left, so these are regrouped to fill it.
        blocks = np.arange(len(rows)) // self._schedule.resources.config.workflow.samples_per_prompt
        given = rows.with_columns(group_id=blocks, **{BEGUN: rows[generation.writes["response_ids"]]})
        return continued(rows, self._perform((step,), given, graph), generation)

    def _perform(self, steps: tuple[Step, ...], rows: Batch, graph: Graph | None = None) -> Batch:
        graph = graph or part_of(self._graph, [step.stage for step in steps if step.kind == "run"])
        experience = self._recall(self._key._replace(inputs=_digest(rows)), graph, rows)
        self._schedule.experience = experience
        self._schedule.perform(steps)
        self.records |= {name: experience.records(name) for name in graph}
        if not len(rows):
            return rows
        return experience.everything().loaded().with_columns(**extras_as_columns(experience))


def _digest(rows: Batch) -> str:
    """Which rows a round has depends on the rounds before. So a record is taken only for the tokens that it had."""
    digest = hashlib.sha256(rows["sample_id"].tobytes() if len(rows) else b"")
    for _, column in sorted(rows.without(ALLOWED).columns.items()):  # the sets follow from the tokens
        if isinstance(column, Ragged) and column.values.dtype.kind == "i":
            digest.update(column.lengths.tobytes() + column.values.tobytes())
    return digest.hexdigest()[:12]
