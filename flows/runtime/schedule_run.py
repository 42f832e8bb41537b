"""A `ScheduleRun` performs one of the plan's schedules, with the settings that were in force in its episode."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from conf.keys import with_settings
from conf.schema import Config
from conf.schema.setting import frozen
from conf.steering import STEPS_PER_EPISODE
from flows.plan.compiler.compile import stage_graphs
from flows.plan.steps import Step
from flows.plan.types import Graph, Plan
from flows.process.errors import RunFailed
from flows.report.observer import Observer
from flows.runtime.experience import Experience
from flows.runtime.scheduler import Scheduler, Submit
from flows.runtime.steps.context import Resources, StepContext
from flows.runtime.steps.perform import perform
from flows.store.code import code_references
from flows.store.journal import Round
from flows.store.metadata import EDITED, RunChange, config_at
from stages.batch import Batch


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
    metrics: dict[str, float] = field(default_factory=dict)  # that no stage logs, such as a curriculum's

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.resources.plan.phases[self.name]

    @property
    def phase(self) -> str:
        """Return the schedule's name, or `eval_NAME` for a named held-out set."""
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
        """Run `work` in one task, under whose heading a UI shows the steps."""
        if self.steps:
            self.scheduler.in_task(self.heading, lambda: work(self))

    def perform(
        self, steps: Iterable[Step] | None = None, beside: Mapping[str, Callable[[], object]] | None = None
    ) -> None:
        """Perform the steps. `beside` is other work, by its title, that runs at the same time."""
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


class InForce:
    """`InForce` starts from the newest `config` and `plan`. An earlier episode is only replayed, and needs no plan."""

    def __init__(self, config: Config, plan: Plan, changes: Sequence[RunChange], run_path: Path) -> None:
        self._config, self._plan, self._changes, self._run_path = config, plan, changes, run_path

    def config(self, episode: int) -> Config:
        config = config_at(self._config, self._changes, episode)
        earlier_code: dict[str, str] = {}
        for change in reversed(self._changes):
            if change.episode > episode:  # a copy holds back to the change that named its code
                earlier_code = {key: copy for key, copy in earlier_code.items() if key not in change.settings}
                earlier_code |= change.earlier_code
        return frozen(with_settings(config, {key: str(self._run_path / copy) for key, copy in earlier_code.items()}))

    def graph(self, episode: int) -> Graph:
        config = self.config(episode)
        if config is self._config:
            return self._plan.graphs["train"]
        # The stages of the evaluation may be in a file that is gone.
        config = replace(config, workflow=replace(config.workflow, eval={}))
        return stage_graphs(config, self._plan.hardware)["train"]

    def just_changed(self, episode: int) -> frozenset[str]:
        """Return the settings that change with `episode`. After an edit of a file, those that name code count too."""
        changes = [change for change in self._changes if change.episode == episode]
        is_edited = any(note.endswith(EDITED) for change in changes for note in change.notes)
        return frozenset(chain(code_references(self._config) if is_edited else (), *(one.settings for one in changes)))

    def steps_changed(self, episode: int) -> bool:
        return any(STEPS_PER_EPISODE & set(change.settings) for change in self._changes if change.episode <= episode)

    def beyond_repeating(self, episode: int) -> set[str]:
        """Return the episode's stages whose model or step the run no longer has."""
        later = [key for change in self._changes if change.episode > episode for key in change.settings]
        then, now = self.graph(episode), self._plan.graphs["train"]
        gone = {name for name, node in then.items() if name not in now or node.stage.model != now[name].stage.model}
        return gone | _on_changed_models(then, [key for key in later if not key.endswith("url")])


@dataclass(frozen=True)
class Schedules:
    resources: Resources
    in_force: InForce
    submit: Submit
    observer: Observer

    def open(
        self, name: str, episode: int, experience: Experience | None = None, folder: Path | None = None
    ) -> ScheduleRun:
        scheduler = Scheduler(self.submit, self.resources.workers.halt)
        experience = experience or Experience(Round("train", 0), {}, Batch({}))  # such a schedule runs no stage
        resources = self.resources
        if name == "train":  # a replay has the settings of its own time
            config, changed = self.in_force.config(episode), self.in_force.just_changed(episode)
            steps_changed = self.in_force.steps_changed(episode)
            resources = replace(resources, config=config, changed=changed, steps_changed=steps_changed)
        return ScheduleRun(resources, scheduler, self.observer, name, episode, experience, folder)

    def open_round(
        self, key: Round, stage_states: dict[str, Any], first_version: int, records: list[dict[str, Any]]
    ) -> ScheduleRun:
        """Open a round of sampling. Its stages' states are apart from the learning ones, which may be behind."""
        schedule = self.open("train", key.episode)
        resources = replace(schedule.resources, round_states=stage_states, first_version=first_version)
        return replace(schedule, resources=resources, records=records, round=key.number)

    def perform(
        self, name: str, episode: int, experience: Experience | None = None, folder: Path | None = None
    ) -> ScheduleRun:
        schedule = self.open(name, episode, experience, folder)
        schedule.in_task(ScheduleRun.perform)
        return schedule


def replaced_stages(before: Graph, now: Graph, keys: Iterable[str]) -> set[str]:
    """Return the stages of `before` that are gone or bound otherwise, or whose model or code `keys` change."""
    keys = set(keys)
    rebound = {name for name, node in before.items() if name not in now or node.stage != now[name].stage}
    edited = {name for name in before if keys & {f"workflow.stages.{name}.op", f"workflow.eval.{name}.op"}}
    return rebound | edited | _on_changed_models(before, keys)


def _on_changed_models(graph: Graph, keys: Iterable[str]) -> set[str]:
    models = {key.split(".")[1] for key in keys if key.startswith("models.") and ".optimizer." not in key}
    return {name for name, node in graph.items() if node.stage.model in models}
