"""`RolloutsInRounds` makes the episodes of a run that samples in rounds.

Episode e's rollout runs while episode `e - max_staleness` learns, and that episode's sync waits for it. So between two
episodes the generator is idle and has the trainer's weights, and no older version is needed again.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from flows.plan.compiler.graph import with_producers
from flows.plan.types import Graph
from flows.runtime.checkpointing import StreamState
from flows.runtime.experience import extras_column, extras_state
from flows.runtime.inputs import ResolvedRun
from flows.runtime.rollouts import Rollouts
from flows.runtime.rounds.filling import EpisodeFiller, RoundRun
from flows.runtime.schedule_run import ScheduleRun, Schedules
from flows.runtime.steps.context import state_key
from flows.store.checkpoints import Manifest
from flows.store.journal import DRAWN, Record, Round
from flows.store.rollouts import PHASE, EpisodeBatch, Pending, as_files, count_groups, restored_rollouts
from flows.store.upgrade import with_later_columns
from stages.batch import Batch
from stages.ops.call import Outcome


class RolloutsInRounds(Rollouts):
    def __init__(self, resolved: ResolvedRun, schedules: Schedules, restored: Manifest | None, finished: int) -> None:
        super().__init__(resolved, schedules, restored, finished)
        assert resolved.plan.rounds
        self._rounds, self._journal = resolved.plan.rounds, resolved.directory.journal
        self._rescored: list[int] = resolved.metadata.rescored
        self._made: dict[int, EpisodeBatch] = {}
        self._begins_after = -1  # the episode that the first rollout follows, unless a checkpoint has a later one
        self._first_states: dict[str, Any] = {}  # of a round's stages, after that episode

    def restore(self) -> None:
        checkpoints = self._resolved.directory.checkpoints
        checkpoint = checkpoints.newest_whole()
        if not checkpoint:
            self._begins_after, self._first_states = 0, {}
            return
        stored = restored_rollouts(checkpoints.path(checkpoint.episode), checkpoint, self._journal)
        self._made = stored | self._made  # of an episode that was learnt from, a checkpoint lacks the batch
        self._begins_after = -1 if stored else checkpoint.episode
        own = [state_key("train", stage) for stage in (*self._rounds.stages, DRAWN)]
        self._first_states = {key: state for key, state in checkpoint.states.items() if key in own}

    def collect(self, episode: ScheduleRun) -> None:
        number, steps = episode.episode, self._resolved.plan.parts.rollout
        rollout, graph = self._rollout(number, episode), self._in_force.graph(number)
        self._made = {later: made for later, made in self._made.items() if later >= number}
        batch = self._without_outdated_scores(rollout.batch, rollout, number)
        episode.experience = self._recall_training(number, batch, _as_records(batch, rollout, graph))
        episode.resources.state.stage_states.update(rollout.pending.states)  # for a checkpoint, and for what follows
        # Only after a change: a new reward, or a stage that another placement has moved into the rollout.
        if any(episode.experience.missing(name).any() for name in self._rounds.stages if name in graph):
            episode.perform(steps)
        else:
            episode.scheduler.skip(steps)

    def conclude(self, episode: ScheduleRun) -> None:
        """Do nothing, since each round's scores have borne on the prompts of the next."""

    def ahead_of(self, episode: ScheduleRun) -> dict[str, Callable[[], object]]:
        """Sample ahead, also past the last episode, so that a run that is made longer has samples of older weights."""
        lacking = self._lacking(episode.episode)

        def make_all() -> None:
            for number in lacking:
                self._rollout(number, episode)

        return {f"episode {lacking[-1]} rollout": make_all} if lacking else {}

    def is_behind(self, episode: int) -> bool:
        return bool(self._lacking(episode))

    def stream_after(self, episode: int) -> StreamState:
        last = episode + self._rounds.max_staleness
        ahead = {later: self._made[later] for later in range(episode + 1, last + 1)}
        pending = self._made[last].pending
        waiting = pending.groups + sum(count_groups(rollout.batch) for rollout in ahead.values())
        files = as_files(ahead or {episode: self._made[episode]}, learnt_through=episode)
        return StreamState(pending.position - waiting, files, last)

    def _lacking(self, episode: int) -> list[int]:
        ahead = range(episode + 1, episode + self._rounds.max_staleness + 1)
        return [number for number in ahead if number not in self._made]

    def _rollout(self, number: int, beside: ScheduleRun) -> EpisodeBatch:
        if number not in self._made:
            self._made[number] = EpisodeBatch.read(self._journal, number) or self._make(number, beside)
        return self._made[number]

    def _make(self, number: int, beside: ScheduleRun) -> EpisodeBatch:
        """Sample an episode's batch. Its steps count towards the time of the episode that they run `beside`."""
        pending, graph = self._pending_before(number, beside), self._in_force.graph(number)
        rounds, states, end = self._rounds, dict(pending.states), self._end_of_the_data(number)
        filler = EpisodeFiller(number, replace(pending, states=states), self._source, self._in_force, rounds, end)
        while filler.needs_a_round:
            key = Round(PHASE, number, filler.rounds_done + 1)
            schedule = self._schedules.open_round(key, states, pending.first_version, beside.records)
            round_run = RoundRun(schedule, key, graph, rounds, partial(self._recall, reopen=True))
            schedule.scheduler.in_task(schedule.heading, partial(filler.add, round_run))
        self._journal.discard(Round("train", number))  # of a rollout that was damaged
        return filler.result(self._scoring(number)).write(self._journal, number)

    def _end_of_the_data(self, number: int) -> float:
        """Return the id of the first group past `runtime.num_data_epochs`, which must not overtake a long response."""
        last = self._resolved.last_episode
        return last * self._prompts if self._resolved.config.runtime.num_data_epochs and number <= last else math.inf

    def _pending_before(self, number: int, beside: ScheduleRun) -> Pending:
        if number - 1 == self._begins_after:
            first_group = (number - 1) * self._prompts
            return Pending(self.position_after(number - 1), first_group, number - 1, states=self._first_states)
        before = self._rollout(number - 1, beside)
        begun = with_later_columns(before.pending.begun, self._in_force.graph(number)[self._rounds.generation].stage)
        ready = self._without_outdated_scores(before.pending.ready, before, number)
        return replace(before.pending, begun=begun, ready=ready)

    def _scoring(self, number: int) -> int:
        return sum(first <= number for first in self._rescored)

    def _without_outdated_scores(self, batch: Batch, source: EpisodeBatch, number: int) -> Batch:
        """Drop the scores of groups that waited through a change of rewards, so that they are scored again."""
        graph = self._in_force.graph(number)
        for node in graph.values():
            batch = with_later_columns(batch, node.stage)
        if source.scoring == self._scoring(number):
            return batch
        sampled = with_producers(graph, [name for name, node in graph.items() if node.stage.needs == "sampling"])
        stages = [node.stage for name, node in graph.items() if name not in sampled]
        outdated = {column for stage in stages for column in (*stage.writes.values(), extras_column(stage.name))}
        return Batch({name: column for name, column in batch.columns.items() if name not in outdated})


def _as_records(batch: Batch, rollout: EpisodeBatch, graph: Graph) -> dict[str, Record]:
    """Return one record for each stage whose columns the batch has, as if the stage had run on these rows."""
    records = {}
    for name, node in graph.items():
        columns = list(node.stage.writes.values())
        has_run = all(column in batch for column in columns) if columns and len(batch) else name in rollout.metrics
        if has_run:
            written = Batch({column: batch[column] for column in columns if column in batch})
            outcome = Outcome(written, rollout.metrics.get(name, {}), state=extras_state(batch, name))
            records[name] = Record(np.arange(len(batch)), outcome, None)
    return records
