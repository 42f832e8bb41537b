"""One run of one of the plan's schedules, as an episode, an evaluation, the start, a save or the export."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flows.plan.steps import Step
from flows.process.errors import RunFailed
from flows.report.observer import Observer
from flows.runtime.experience import Experience
from flows.runtime.in_force import InForce
from flows.runtime.scheduler import Scheduler, Submit
from flows.runtime.steps.context import Resources, StepContext
from flows.runtime.steps.perform import perform
from flows.store.journal import Round


@dataclass
class ScheduleRun:
    resources: Resources
    scheduler: Scheduler
    observer: Observer
    name: str  # a key of the plan's `phases`
    episode: int
    experience: Experience
    folder: Path | None  # what `save` and `export` write to
    records: list[dict[str, Any]] = field(default_factory=list)  # of its finished steps, as in steps.jsonl
    round: int = 0  # its number, if it is one round of a rollout

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.resources.plan.phases[self.name]

    @property
    def phase(self) -> str:
        """Its name, and for a named held-out set `eval_NAME`."""
        return self.experience.round.phase if self.name == "eval" else self.name

    @property
    def heading(self) -> str:
        if self.name in ("start", "export"):
            return self.name
        if self.round:
            return f"episode {self.episode} round {self.round}"
        return f"episode {self.episode}" if self.name == "train" else f"episode {self.episode} {self.phase}"

    def title(self, step: Step) -> str:
        return f"{self.heading} / {step.label}"

    def in_task(self, work: Callable[["ScheduleRun"], None]) -> None:
        """A UI shows the steps that `work` performs under one heading."""
        if self.steps:
            self.scheduler.in_task(self.heading, lambda: work(self))

    def perform(
        self, steps: Iterable[Step] | None = None, beside: Mapping[str, Callable[[], object]] | None = None
    ) -> None:
        """`beside` is other work, by its title, that runs at the same time."""
        for title, work in (beside or {}).items():
            self.scheduler.start_beside(title, work)
        self.scheduler.run(self.steps if steps is None else steps, self.perform_step, self.title)

    def perform_step(self, step: Step) -> None:
        directory, title = self.resources.directory, self.title(step)
        context = StepContext(
            self.resources, step, title, self.name, self.episode, self.experience, self.folder, self.scheduler.failed
        )
        try:
            directory.require_still_there()
            self.observer.step_started(title)
            perform(context, step)
        except RunFailed as error:
            if step.kind == "run":
                error.args = (f"{error}{context.data_note}",)
            raise
        record = context.record() | ({"round": self.round} if self.round else {})
        directory.steps.append(record)
        self.records.append(record)


@dataclass(frozen=True)
class Schedules:
    """Makes the runs of a plan's schedules."""

    resources: Resources
    in_force: InForce
    submit: Submit
    observer: Observer

    def open(
        self, name: str, episode: int, experience: Experience | None = None, folder: Path | None = None
    ) -> ScheduleRun:
        scheduler = Scheduler(self.submit, self.resources.workers.halt)
        experience = experience or Experience.empty()
        resources = self.resources
        if name == "train":  # a replay has the settings of its own time
            config, changed = self.in_force.config(episode), self.in_force.just_changed(episode)
            steps_changed = self.in_force.steps_changed(episode)
            resources = replace(resources, config=config, changed=changed, steps_changed=steps_changed)
        return ScheduleRun(resources, scheduler, self.observer, name, episode, experience, folder)

    def open_round(
        self, key: Round, stage_states: dict[str, Any], first_version: int, records: list[dict[str, Any]]
    ) -> ScheduleRun:
        """Its stages' states are apart from the learning ones, which may be episodes behind."""
        schedule = self.open("train", key.episode)
        resources = replace(schedule.resources, round_states=stage_states, first_version=first_version)
        return replace(schedule, resources=resources, records=records, round=key.number)

    def perform(
        self, name: str, episode: int, experience: Experience | None = None, folder: Path | None = None
    ) -> ScheduleRun:
        schedule = self.open(name, episode, experience, folder)
        schedule.in_task(ScheduleRun.perform)
        return schedule
