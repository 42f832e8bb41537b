"""This module decides which prompts each episode takes, and recalls what the journal has of its experience."""

from collections.abc import Callable

from flows.plan.compiler.benchmarks import GENERATION, LIKELIHOOD, of_rows
from flows.plan.types import Graph
from flows.process.errors import RunFailed
from flows.runtime.checkpointing import StreamState
from flows.runtime.experience import Experience
from flows.runtime.inputs import ResolvedRun
from flows.runtime.prompts import prompts_of
from flows.runtime.schedule_run import ScheduleRun, Schedules
from flows.runtime.steps.outages import reopen_failures
from flows.store.checkpoints import Manifest
from flows.store.journal import Record, Round
from flows.store.upgrade import position_of
from stages.batch import Batch
from stages.ops.benchmark import is_generated


class Rollouts:
    """`Rollouts` makes each episode of the next batch of prompts, sampled whole. `rounds/` has the other way."""

    def __init__(self, resolved: ResolvedRun, schedules: Schedules, restored: Manifest | None, finished: int) -> None:
        config, self._resolved = resolved.config, resolved
        self._schedules, self._in_force = schedules, schedules.in_force
        self._source = prompts_of(resolved, schedules.in_force)
        self._group_size = config.workflow.samples_per_prompt
        self._prompts = config.runtime.sample_per_episode // self._group_size
        self._offset = 0  # of the stream from where whole episodes alone would have taken it
        if restored:
            self._offset = position_of(restored, config) - self.position_after(restored.episode)
        # Where the run stopped. Episode 0 is the baseline, which counts once an episode has followed it.
        self._unfinished = {Round(phase, finished + 1) for phase in ("train", *resolved.evaluated)}
        if not finished:
            self._unfinished |= {Round(phase, 0) for phase in resolved.evaluated}

    def restore(self) -> None:
        """Take the samples that the newest checkpoint holds."""

    def collect(self, episode: ScheduleRun) -> None:
        """Give the episode its experience, with all that the rollout's stages write."""
        positions = range(self.position_after(episode.episode - 1), self.position_after(episode.episode))
        prompts = self._source.draw(episode, positions) if self._resolved.data else Batch({})
        episode.experience = self._recall_training(episode.episode, prompts, {})
        episode.perform(self._resolved.plan.parts.rollout)

    def conclude(self, episode: ScheduleRun) -> None:
        """Let the episode's scores bear on the prompts of the next."""
        if self._resolved.data:
            self._source.conclude(episode)

    def ahead_of(self, episode: ScheduleRun) -> dict[str, Callable[[], object]]:
        """Return the work that goes on while the episode learns, by its title."""
        return {}

    def is_behind(self, episode: int) -> bool:
        """Return whether a rollout still needs the weights from before the episode's update."""
        return False

    def stream_after(self, episode: int) -> StreamState:
        return StreamState(self.position_after(episode))

    def position_after(self, episode: int) -> int:
        return self._offset + episode * self._prompts

    def for_evaluation(self, phase: str, episode: int) -> Experience:
        key, graph = Round(phase, episode), self._resolved.plan.graphs["eval"]
        if benchmark := self._resolved.benchmarks.get(phase):
            requests = benchmark.questions.requests
            needed = {GENERATION if generates else LIKELIHOOD for generates in is_generated(requests)}
            return self._recall(key, {name: graph[name] for name in graph if name in needed}, requests, reopen=False)
        held_out = self._resolved.held_out[phase]
        prompts = held_out.batch(range(len(held_out)), self._group_size)
        return self._recall(key, of_rows(graph), prompts, reopen=self._stopped_in(key))

    def _recall_training(self, episode: int, rows: Batch, given: dict[str, Record]) -> Experience:
        key = Round("train", episode)
        experience = self._recall(key, self._in_force.graph(episode), rows, given, reopen=self._stopped_in(key))
        for stage in sorted(self._in_force.beyond_repeating(episode)):
            if experience.missing(stage).any():
                raise RunFailed(
                    f"The journal has lost stage '{stage}' of episode {episode}, and a later change replaced that "
                    "stage, so it cannot be computed again. Go on from a checkpoint with `python -m flows.fork`."
                )
        return experience

    def _stopped_in(self, key: Round) -> bool:
        """Return whether the run stopped in this round, and clear that mark."""
        stopped = key in self._unfinished
        self._unfinished.discard(key)
        return stopped

    def _recall(
        self, key: Round, graph: Graph, rows: Batch, given: dict[str, Record] | None = None, *, reopen: bool
    ) -> Experience:
        """Recall a round. With `reopen`, ask again for a missing reward that nothing was trained on."""
        plan, journal, given = self._resolved.plan, self._resolved.directory.journal, given or {}
        experience = Experience(key, graph, rows)
        experience.recall(journal, given)
        stages = [node.stage for node in graph.values()]
        if not reopen or any(stage.trains and experience.records(stage.name) for stage in stages):
            return experience
        rewards = [stage for stage in stages if stage.model and plan.models[stage.model].spec.is_callable]
        if reopened := reopen_failures(experience, journal, rewards):
            given = {name: record for name, record in given.items() if name not in reopened}
            return self._recall(key, graph, rows, given, reopen=False)
        return experience
