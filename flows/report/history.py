"""A `History` is what a run directory says of its run, read once for the report, the viewer and a comparison."""

from copy import copy
from functools import cached_property
from typing import Any

from conf.errors import Refusal
from flows.analysis.stragglers import Stragglers
from flows.analysis.times import Record, StepTimes
from flows.health.findings import read_findings, standing_collapse
from flows.store.directory import RunDirectory
from flows.store.samples import evaluated_phases, read_samples
from flows.store.task_metrics import of_task


class History:
    def __init__(self, directory: RunDirectory, verify: bool = True) -> None:
        """`verify` holds every file against its copy. That reads all samples, and a live run may fail it."""
        if verify:
            directory.require()
        self.directory, self.settings, self.metadata = directory, directory.settings(), directory.metadata()
        try:
            self.plan, self.metrics = directory.plan(), directory.metrics.read()
        except (OSError, ValueError) as error:
            raise Refusal(f"The plan or the metrics in '{directory.path}' cannot be read: {error}") from error
        self.baseline, self.changes = self.metadata.baseline or {}, self.metadata.changes
        self.findings, self.collapse = read_findings(directory), standing_collapse(directory)
        self.tasks, self.task = list(self.settings.get("tasks") or ()), ""  # "" is the whole run
        self.whole = self  # which `of_task` leaves as it is

    def of_task(self, task: str) -> "History":
        """Return the history with only that task's metrics, samples and findings, and the whole run's findings."""
        own = copy(self)
        own.task, own.baseline = task, of_task(self.baseline, task)
        own.metrics = [of_task(row, task) for row in self.metrics]
        own.findings = [finding for finding in self.findings if finding.task in (task, None)]
        return own

    def samples(self, phase: str, episode: int) -> list[dict[str, Any]]:
        kept = read_samples(self.directory.path, phase, episode)
        return [sample for sample in kept if sample.get("task") == self.task] if self.task else kept

    @cached_property
    def steps(self) -> list[Record]:
        return self.directory.steps.read()

    @property
    def stragglers(self) -> Stragglers:
        return self._ranks[0]

    @property
    def times(self) -> list[StepTimes]:
        return self._ranks[1]

    @cached_property
    def _ranks(self) -> tuple[Stragglers, list[StepTimes]]:
        stragglers = Stragglers(self.plan)
        return stragglers, stragglers.add_run(self.steps)

    @cached_property
    def phases(self) -> list[str]:
        """Return `eval` for the unnamed held-out set and `eval_NAME` for each named one, even if since dropped."""
        runtime = self.settings["runtime"]
        phases = ["eval"] if runtime.get("eval_data_path") and not self.tasks else []
        phases += [f"eval_{name}" for name in runtime["eval_sets"]]
        return list(dict.fromkeys(phases + evaluated_phases(self.directory.path))) or ["eval"]

    def curve(self, metric: str) -> list[tuple[int, float]]:
        return curve(self.metrics, self.baseline, metric)

    def changes_in_words(self) -> list[str]:
        return [f"From episode {change.episode}: {text}" for change in self.changes if (text := change.describe())]


def curve(metrics: list[dict[str, Any]], baseline: dict[str, Any], name: str) -> list[tuple[int, float]]:
    """Return a metric's (episode, value) points. The evaluation before training is episode 0."""
    rows = [{**baseline, "episode": 0}, *metrics]
    return [(row["episode"], row[name]) for row in rows if row.get(name) is not None]
