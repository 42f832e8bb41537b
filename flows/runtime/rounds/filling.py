"""This module fills an episode's batch round by round. Only tokens and the stream's order decide what is in it."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conf.tasks import metric_prefix
from flows.plan.compiler.rounds import part_of
from flows.plan.steps import Step
from flows.plan.types import Graph, Rounds
from flows.process.errors import RunFailed
from flows.runtime.experience import Experience, extras_as_columns
from flows.runtime.metrics import summed
from flows.runtime.prompts import Prompts
from flows.runtime.rounds.groups import continued, dropped_groups, joined, split, unfinished_rows, with_empty_responses
from flows.runtime.schedule_run import InForce, ScheduleRun
from flows.store.journal import Record, Round
from flows.store.rollouts import EpisodeBatch, Pending, Sums, count_groups
from stages.batch import Batch, Ragged
from stages.engines.inputs import ALLOWED
from stages.engines.requests import TOKEN_VERSIONS
from stages.engines.sync_policy import version_before
from stages.ops.failures import is_failure
from stages.ops.generate import BEGUN

log = logging.getLogger("rota")


Recall = Callable[[Round, Graph, Batch], Experience]


class RoundRun:
    """A `RoundRun` performs the plan's rollout steps once, on new prompts and on the partial rollouts."""

    def __init__(self, schedule: ScheduleRun, key: Round, graph: Graph, rounds: Rounds, recall: Recall) -> None:
        self._schedule, self._key, self._graph, self._rounds, self._recall = schedule, key, graph, rounds, recall
        self.records: dict[str, list[Record]] = {}  # by stage

    def run(self, prompts: Batch, begun: Batch) -> tuple[Batch, Batch]:
        """Return the groups that the round finished, with every stage's columns, and those that are still partial."""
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
        return experience.everything().with_columns(**extras_as_columns(experience))


def _digest(rows: Batch) -> str:
    """Digest a round's tokens, which depend on the rounds before, so that a record serves only for the same ones."""
    digest = hashlib.sha256(rows["sample_id"].tobytes() if len(rows) else b"")
    for _, column in sorted(rows.without(ALLOWED).columns.items()):  # the sets follow from the tokens
        if isinstance(column, Ragged) and column.empty.dtype.kind == "i":
            digest.update(column.lengths.tobytes())
            for row in column:
                digest.update(row.tobytes())
    return digest.hexdigest()[:12]


class EpisodeFiller:
    """An `EpisodeFiller` begins groups with ids below `end`. Each ends in a batch, in `pending`, or as a drop."""

    def __init__(
        self, episode: int, pending: Pending, source: Prompts, in_force: InForce, rounds: Rounds, end: float
    ) -> None:
        config, graph = in_force.config(episode), in_force.graph(episode)
        rounds = replace(rounds, max_rounds=config.runtime.max_rounds or rounds.max_rounds)
        self._episode, self._pending, self._source, self._end = episode, pending, source, end
        self._stream = source.stream(episode, pending)
        self._generation, self._rounds, self._config = graph[rounds.generation].stage, rounds, config
        self._group_size = config.workflow.samples_per_prompt
        self._wanted = config.runtime.sample_per_episode // self._group_size
        self._records: dict[str, list[Record]] = {}
        self._dropped: dict[str, Counter[str]] = {task: Counter() for task in ("", *config.tasks)}  # "" is all
        self._failures: list[bool] = []  # for each sample that was scored
        self.rounds_done = 0

    @property
    def needs_a_round(self) -> bool:
        """Return whether to go on. Partial rollouts get a round in every episode, which bounds their staleness."""
        is_owed = self.rounds_done == 0 and len(self._pending.begun) > 0
        return is_owed or (not self._is_full and self.rounds_done < self._rounds.max_rounds)

    def add(self, round_run: RoundRun) -> None:
        pending = self._pending
        unfinished = len(unfinished_rows(pending.begun, self._generation))
        free_places = self._wanted * self._group_size - unfinished
        groups_left = max(self._end - pending.next_group, 0)
        count = 0 if self._is_full else int(min(free_places // self._group_size, groups_left))
        finished, begun = round_run.run(self._next_prompts(count), pending.begun)
        for name, records in round_run.records.items():
            self._records.setdefault(name, []).extend(records)
        self._stream.observe(finished)
        ready = joined(pending.ready, self._kept(finished))
        position, next_group = pending.position + count, pending.next_group + count
        self._pending = replace(pending, position=position, next_group=next_group, begun=begun, ready=ready)
        self.rounds_done += 1

    def result(self, scoring: int) -> EpisodeBatch:
        if not self._is_full:
            self._say_that_it_is_short()
        batch = left = self._pending.ready
        if len(batch):
            batch, left = split(batch, np.unique(batch["group_id"])[: self._wanted])  # the oldest groups go first
        pending, of_the_stream = self._source.after_rounds(self._stream, replace(self._pending, ready=left))
        metrics = {name: summed(records) for name, records in self._records.items()}
        own: Sums = {"rounds": (float(self.rounds_done), None)}
        own |= {name: (value, 1.0) for name, value in of_the_stream.items()}
        for task in self._dropped:
            own |= {metric_prefix(task) + name: sums for name, sums in self._of_groups(task, batch, pending).items()}
        metrics[self._generation.name] = metrics.get(self._generation.name, {}) | own
        return EpisodeBatch(batch, pending, metrics, scoring)

    def _of_groups(self, task: str, batch: Batch, pending: Pending) -> Sums:
        """Return what became of the groups of `task`, or with "" of all."""
        parts = batch, pending.begun, pending.ready
        trained, *waiting = (part.select(part.task_rows().get(task, [])) if task else part for part in parts)
        counts = {"groups_trained": count_groups(trained), "groups_pending": sum(map(count_groups, waiting))}
        counts["groups_dropped"] = self._dropped[task].total()
        counts |= {f"groups_dropped_{reason}": self._dropped[task][reason] for reason in self._rounds.drops}
        sums: Sums = {name: (float(count), None) for name, count in counts.items()}
        return sums | self._staleness(trained)

    @property
    def _is_full(self) -> bool:
        return count_groups(self._pending.ready) >= self._wanted

    def _next_prompts(self, count: int) -> Batch:
        if not count:
            return Batch({})
        position, first = self._pending.position, self._pending.next_group
        prompts = self._stream.batch(range(position, position + count), self._group_size)
        sample_ids = prompts["sample_id"] + first * self._group_size
        return prompts.with_columns(group_id=prompts["group_id"] + first, sample_id=sample_ids)

    def _kept(self, finished: Batch) -> Batch:
        dropped = dropped_groups(finished, self._rounds.drops, self._config)
        self._dropped[""].update(dropped.values())
        for task, rows in finished.task_rows().items() if self._config.tasks else ():
            groups = np.unique(finished["group_id"][rows]).tolist()
            self._dropped[task].update(dropped[group] for group in groups if group in dropped)
        if "unscored" in self._rounds.drops and len(finished):
            self._require_some_score(finished["score"])
        return split(finished, np.array(list(dropped)))[1] if dropped else finished

    def _require_some_score(self, scores: np.ndarray) -> None:
        """Stop on a broken reward, which would otherwise have every group dropped, episode after episode."""
        self._failures += is_failure(scores).tolist()
        if all(self._failures) and len(self._failures) >= max(self._wanted, 2) * self._group_size:
            raise RunFailed(
                f"The reward is missing for all {len(self._failures)} samples of episode {self._episode}. "
                "The warnings above give the cause."
            )

    def _staleness(self, batch: Batch) -> Sums:
        """Count, for each token, the updates between the weights that sampled it and those that learn from it."""
        name = self._generation.writes
        if not len(batch) or not {"weight_version", "response_ids"} <= set(name):
            return {"staleness": (0.0, 0.0)}
        lengths, now = batch[name["response_ids"]].lengths, version_before(self._episode)
        if TOKEN_VERSIONS in batch:
            counted = (np.unique(row, return_counts=True) for row in batch[TOKEN_VERSIONS])
            versions, counts = map(np.concatenate, zip(*counted, strict=True))
        else:
            versions, counts = batch[name["weight_version"]][lengths > 0], lengths[lengths > 0]
        lags, tokens = now - versions, int(counts.sum())
        return {
            "staleness": (float(lags @ counts), tokens),
            "staleness_max": (float(lags.max(initial=0)), None),
            "stale_token_fraction": (float(counts[lags > 0].sum()), tokens),
        }

    def _say_that_it_is_short(self) -> None:
        causes = [f"{count} were {reason}" for reason, count in self._dropped[""].items()]
        causes += [f"{begun} are not finished"] if (begun := count_groups(self._pending.begun)) else []
        log.warning(
            "Episode %d goes on with %d of its %d groups after round %d (runtime.max_rounds): %s.",
            *(self._episode, count_groups(self._pending.ready), self._wanted, self.rounds_done, ", ".join(causes)),
        )
