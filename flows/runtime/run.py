"""A run in progress: everything that the loop in `train.py` and the steps work with."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from flows.cluster.calls import WorkerGroups
from flows.launch.prepare import Prepared
from flows.report.observer import Observers
from flows.runtime.checkpointing import Checkpointer
from flows.runtime.experience import Experience
from flows.runtime.steps.context import ScheduleRun
from flows.runtime.steps.outages import reopen_failures
from flows.runtime.worker_state import WorkerState
from stages.batch import Batch
from stages.data.order import episode_rows
from stages.engines.base import ModelSpec
from stages.stage import Binding


class Scheduler(Protocol):
    def __call__(self, phase: ScheduleRun) -> None:
        """Performs the phase's steps in an order that their edges allow, and raises the first error."""


class Run:
    def __init__(self, prepared: Prepared, workers: WorkerGroups, scheduler: Scheduler, observers: Observers) -> None:
        self.config, self.plan, self.directory = prepared.config, prepared.plan, prepared.directory
        self.data, self.held_out = prepared.data, prepared.held_out
        self.workers, self.observers, self._scheduler = workers, observers, scheduler
        self._code = prepared.code
        restored = self.directory.checkpoints.newest_whole()
        self.worker_state = WorkerState(self.plan, restored.states if restored else {})
        self.episode = restored.episode + 1 if restored else 1  # the furthest that it has begun
        self.directory.drop_what_cannot_be_replayed(self.episode - 1)
        self.history = {row["episode"]: row for row in self.directory.metrics.read()}
        # Where it stopped. Episode 0 is the evaluation before training, which counts once an episode has followed it.
        stopped_in = len(self.history) + 1
        self._unsettled = {("train", stopped_in), ("eval", stopped_in), *([] if self.history else [("eval", 0)])}
        self.checkpointer = Checkpointer(self)
        self.clock = time.monotonic()  # when the last episode was recorded

    @property
    def last_episode(self) -> int:
        return self.config.runtime.num_episode if self.plan.graphs["train"] else 1

    @property
    def next_episode(self) -> int:
        """The first that some trainer lacks. After a loss, that is where the replay starts."""
        return min([self.episode, *(episode + 1 for episode in self.worker_state.applied.values())])

    def episode_data(self, episode: int) -> Batch | None:
        if self.data is None:
            return None
        runtime, repeats = self.config.runtime, self.config.workflow.samples_per_prompt
        count = runtime.sample_per_episode // repeats
        return self.data.batch(
            episode_rows(len(self.data), count, episode, runtime.seed, self.config.data.shuffle), repeats
        )

    def held_out_data(self) -> Batch | None:
        if self.held_out is None:
            return None
        return self.held_out.batch(range(len(self.held_out)), self.config.workflow.samples_per_prompt)

    def perform(self, name: str, episode: int, data: Batch | None = None, folder: Path | None = None) -> ScheduleRun:
        """Goes through one of the plan's schedules. What the journal has is not computed again."""
        phase = ScheduleRun(self, name, episode, self._recall(name, episode, data), folder)
        if phase.steps:
            self._scheduler(phase)
        return phase

    def replay_evaluation(self, episode: int) -> None:
        """Brings back the `state` that its stages had after it. Its figures are recorded already."""
        in_driver = [name for name, node in self.plan.graphs["eval"].items() if node.stage.model is None]
        if not in_driver or self.held_out is None:
            return
        experience = self._recall("eval", episode, self.held_out_data())
        if any(experience.missing(name).any() for name in in_driver):
            self.perform("eval", episode, self.held_out_data())
        else:
            self.worker_state.states |= {
                f"eval.{name}": experience.records(name)[0].outcome.state for name in in_driver
            }

    def shipped(self, stage: Binding) -> Binding:
        return replace(stage, op=self._code.get(stage.op, stage.op))

    def shipped_model(self, spec: ModelSpec) -> ModelSpec:
        function = spec.settings.function
        return replace(spec, settings=replace(spec.settings, function=self._code.get(function or "", function)))

    def _recall(self, name: str, episode: int, data: Batch | None) -> Experience:
        """A missing reward that nothing was trained on yet is asked for again: its cause may have been fixed since."""
        graph, journal = self.plan.graphs.get(name, {}), self.directory.journal
        experience = Experience(graph, data or Batch({}))
        experience.recall(journal, episode, name)
        if (name, episode) not in self._unsettled:
            return experience
        self._unsettled.remove((name, episode))
        stages = [node.stage for node in graph.values()]
        if any(stage.trains and experience.records(stage.name) for stage in stages):
            return experience
        rewards = [stage for stage in stages if stage.model and self.plan.models[stage.model].spec.kind == "callable"]
        reopened = reopen_failures(experience, journal, episode, name, rewards)
        return self._recall(name, episode, data) if reopened else experience
