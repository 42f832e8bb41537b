"""Fills one episode's batch, round by round. Only tokens and the order of the stream decide what is in it."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np

from conf.schema import Config
from flows.plan.types import Graph, Rounds
from flows.process.errors import RunFailed
from flows.runtime.metrics import summed
from flows.runtime.rounds.dropping import dropped_groups
from flows.runtime.rounds.groups import joined, split, split_oldest, unfinished_rows
from flows.runtime.rounds.round import RoundRun
from flows.store.journal import Record
from flows.store.rollouts import Pending, Rollout, Sums, count_groups
from stages.batch import Batch
from stages.data.stream import PromptStream
from stages.engines.requests import TOKEN_VERSIONS
from stages.engines.sync_policy import version_before
from stages.ops.failures import is_failure

log = logging.getLogger("rota")


class Filling:
    """Every group before `pending.position` is in one place: an earlier batch, `pending`, or the count of drops."""

    def __init__(
        self,
        episode: int,
        pending: Pending,
        stream: PromptStream,
        graph: Graph,
        rounds: Rounds,
        config: Config,
        end: float,
    ) -> None:
        """It begins no group whose id is `end` or more."""
        self._episode, self._pending, self._stream, self._end = episode, pending, stream, end
        self._generation, self._rounds, self._config = graph[rounds.generation].stage, rounds, config
        self._group_size = config.workflow.samples_per_prompt
        self._wanted = config.runtime.sample_per_episode // self._group_size
        self._records: dict[str, list[Record]] = {}
        self._dropped: Counter[str] = Counter()
        self._failures: list[bool] = []  # for each sample that was scored
        self.rounds_done = 0

    @property
    def needs_a_round(self) -> bool:
        """Begun responses get one in every episode, which bounds their lag."""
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
        ready = joined(pending.ready, self._kept(finished))
        position, next_group = pending.position + count, pending.next_group + count
        self._pending = replace(pending, position=position, next_group=next_group, begun=begun, ready=ready)
        self.rounds_done += 1

    def result(self, scoring: int) -> Rollout:
        if not self._is_full:
            self._say_that_it_is_short()
        batch, left = split_oldest(self._pending.ready, self._wanted)
        pending = replace(self._pending, ready=left)
        metrics = {name: summed(records) for name, records in self._records.items()}
        counts = {"rounds": self.rounds_done, "groups_trained": count_groups(batch), "groups_pending": pending.groups}
        counts["groups_dropped"] = self._dropped.total()
        counts |= {f"groups_dropped_{reason}": self._dropped[reason] for reason in self._rounds.drops}
        own: Sums = {name: (float(count), None) for name, count in counts.items()}
        metrics[self._generation.name] = metrics.get(self._generation.name, {}) | own | self._staleness(batch)
        return Rollout(batch, pending, metrics, scoring)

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
        self._dropped.update(dropped.values())
        if "unscored" in self._rounds.drops and len(finished):
            self._require_some_score(finished["score"])
        return split(finished, np.array(list(dropped)))[1] if dropped else finished

    def _require_some_score(self, scores: np.ndarray) -> None:
        """A reward that is broken would otherwise have every group dropped, episode after episode."""
        self._failures += is_failure(scores).tolist()
        if all(self._failures) and len(self._failures) >= max(self._wanted, 2) * self._group_size:
            raise RunFailed(
                f"The reward is missing for all {len(self._failures)} samples of episode {self._episode}. "
                "The warnings above give the cause."
            )

    def _staleness(self, batch: Batch) -> Sums:
        """Over the batch's tokens: the updates between the weights that sampled each and those that learn from it."""
        name = self._generation.writes
        if not len(batch) or not {"weight_version", "response_ids"} <= set(name):
            return {"staleness": (0.0, 0.0)}
        by_row = batch[name["weight_version"]][batch[name["response_ids"]].row_index]
        lags = version_before(self._episode) - (batch[TOKEN_VERSIONS].values if TOKEN_VERSIONS in batch else by_row)
        return {
            "staleness": (float(lags.sum()), len(lags)),
            "staleness_max": (float(lags.max(initial=0)), None),
            "stale_token_fraction": (float((lags > 0).sum()), len(lags)),
        }

    def _say_that_it_is_short(self) -> None:
        causes = [f"{count} were {reason}" for reason, count in self._dropped.items()]
        causes += [f"{begun} are not finished"] if (begun := count_groups(self._pending.begun)) else []
        log.warning(
            "Episode %d goes on with %d of its %d groups after round %d (runtime.max_rounds): %s.",
            *(self._episode, count_groups(self._pending.ready), self._wanted, self.rounds_done, ", ".join(causes)),
        )
