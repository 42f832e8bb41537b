"""A `History` is what a run directory says of its run, read once for the report and for a comparison."""

from functools import cached_property
from typing import Any

from conf.errors import Refusal
from flows.analysis.stragglers import Stragglers
from flows.store.directory import RunDirectory
from flows.store.samples import evaluated_phases


class History:
    def __init__(self, directory: RunDirectory) -> None:
        directory.require()
        self.directory, self.settings = directory, directory.settings()
        try:
            self.plan, self.metrics, self.steps = directory.plan(), directory.metrics.read(), directory.steps.read()
        except (OSError, ValueError) as error:
            raise Refusal(f"The plan, metrics or steps in '{directory.path}' cannot be read: {error}") from error
        self.stragglers = Stragglers(self.plan)
        self.times = self.stragglers.add_run(self.steps)
        self.baseline, self.changes = directory.metadata().baseline or {}, directory.metadata().changes

    @cached_property
    def phases(self) -> list[str]:
        """Return `eval` for the unnamed held-out set and `eval_NAME` for each named one, even if since dropped."""
        runtime = self.settings["runtime"]
        phases = ["eval"] if runtime.get("eval_data_path") else []
        phases += [f"eval_{name}" for name in runtime["eval_sets"]]
        return list(dict.fromkeys(phases + evaluated_phases(self.directory.path))) or ["eval"]

    def curve(self, metric: str) -> list[tuple[int, float]]:
        return curve(self.metrics, self.baseline, metric)

    def changes_in_words(self) -> list[str]:
        return [f"From episode {change.episode}: {text}" for change in self.changes if (text := change.describe())]

    def change_episodes(self) -> list[int]:
        return sorted({change.episode for change in self.changes if change.describe()})


def curve(metrics: list[dict[str, Any]], baseline: dict[str, Any], name: str) -> list[tuple[int, float]]:
    """Return a metric's (episode, value) points. The evaluation before training is episode 0."""
    rows = [{**baseline, "episode": 0}, *metrics]
    return [(row["episode"], row[name]) for row in rows if row.get(name) is not None]
