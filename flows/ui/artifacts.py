"""`Artifacts` keeps a flow run's artifacts up to date, from a thread that training never waits for."""

import contextvars
import json
import logging
import textwrap
import threading
from collections import deque
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId
from prefect.runtime import flow_run

from flows.analysis.stragglers import Stragglers
from flows.analysis.times import StepTimes
from flows.health.findings import Finding, read_findings, standing_collapse
from flows.plan.render import as_json, as_text
from flows.report.charts import GREY, Mark, charts_of
from flows.report.drawing import drawn
from flows.report.observer import Observer
from flows.report.sample_rows import extremes_by_prompt
from flows.report.terminal import places
from flows.report.time_views import TimeSpent, heat_map
from flows.runtime.inputs import ResolvedRun
from flows.store.samples import read_samples
from flows.store.snapshot import PARENT
from flows.ui.api import viewed_folder
from flows.ui.markup import as_code_block, as_findings, as_picture, as_table, way_to_the_viewer

PICTURES = {
    "Reward": "reward",
    "Reward parts": "reward-parts",
    "KL to the reference": "kl",
    "Reverse KL to the teacher": "reverse-kl",
    "Accuracy": "accuracy",
    "Loss": "loss",
}
REFRESH_S = 15
LAST_REFRESH_S = 10  # how long the end of a run waits for it
PROMPTS_SHOWN = 8
LONGEST_TEXT = 600

HEAT_MAP_STEPS = 400  # the latest
log = logging.getLogger("rota")

Content = tuple[str, str, Any]  # type, description and data


class Artifacts(Observer):
    def __init__(self, resolved: ResolvedRun, step: str = "") -> None:
        """`step` names the run among those of a recipe, which share one flow run."""
        self._resolved, self._flow_run = resolved, UUID(flow_run.id)
        self._prefix = f"{step.lower().replace('_', '-')}-" if step else ""
        self._time_spent, self._stragglers = TimeSpent(), Stragglers(as_json(resolved.plan))
        self._times: deque[StepTimes] = deque(maxlen=HEAT_MAP_STEPS)
        self._ids: dict[tuple[str | None, str | None], UUID] | None = None
        self._sent: dict[str, Content] = {}
        self._news, self._ending, self._lock = threading.Event(), threading.Event(), threading.Lock()
        self._news.set()
        run, parent = resolved.directory.path, resolved.config.runtime.fork_from
        if run.name == PARENT:  # a fork replays its parent in a folder inside its own
            run, parent = run.parent, None
        self._viewer = way_to_the_viewer(viewed_folder(), run, parent)
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=[self._keep_up], daemon=True)
        self._thread.start()

    def episode_finished(self, metrics: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        with self._lock:
            self._time_spent.add(steps)
            self._stragglers.add(steps)
            self._times += self._stragglers.times
        self._news.set()

    def noticed(self, finding: Finding) -> None:
        self._news.set()

    def went_back(self, episode: int) -> None:
        self._news.set()

    def close(self) -> None:
        if self._ending.is_set():
            return
        self._ending.set()
        self._news.set()
        self._thread.join(LAST_REFRESH_S)

    def _keep_up(self) -> None:
        last, failing = False, False
        while not last:
            self._news.wait()
            self._news.clear()
            last = self._ending.is_set()
            try:
                self._publish()
                failing = False
            except Exception as error:
                if not failing:
                    cause = f"{type(error).__name__}: {error}"
                    log.warning("The UI's artifacts are behind, and training goes on: %s", cause)
                failing = True
                self._news.set()
            if self._ending.wait(REFRESH_S):
                self._news.set()

    def _publish(self) -> None:
        with get_client(sync_client=True) as client:
            if self._ids is None:  # a retry takes over the artifacts of its first attempt
                mine = ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[self._flow_run]))
                self._ids = {(old.key, old.type): old.id for old in client.read_artifacts(artifact_filter=mine)}
            contents = {self._prefix + key: content for key, content in self._contents().items()}
            for key in self._sent.keys() - contents.keys():  # a rollback to the start leaves no curves
                client.delete_artifact(self._ids[key, self._sent[key][0]])
                del self._ids[key, self._sent.pop(key)[0]]
            for key, content in contents.items():
                kind, description, data = content
                if (key, kind) not in self._ids:
                    new = ArtifactCreate(
                        key=key, type=kind, description=description, data=data, flow_run_id=self._flow_run
                    )
                    self._ids[key, kind] = client.create_artifact(new).id
                elif self._sent.get(key) != content:
                    client.update_artifact(self._ids[key, kind], ArtifactUpdate(description=description, data=data))
                self._sent[key] = content

    def _contents(self) -> dict[str, Content]:
        plan, directory = self._resolved.plan, self._resolved.directory
        metrics = directory.metrics.read()
        total = self._resolved.last_episode
        contents: dict[str, Content] = {
            "viewer": ("markdown", *self._viewer),
            "health": ("markdown", *as_findings(read_findings(directory), standing_collapse(directory))),
            "plan": ("markdown", "The slots, and the steps of an episode", as_code_block(as_text(plan))),
            "results": ("markdown", "Where the results are", as_code_block("\n".join(places(directory)))),
            "progress": ("progress", f"Episode {len(metrics)} of {total}", 100 * len(metrics) / total),
        }
        if not metrics:
            return contents
        baseline = directory.metadata().baseline or {}
        changes = [change.episode for change in directory.metadata().changes if change.describe()]
        charts = charts_of(metrics, baseline, (), [Mark(episode, "change", GREY) for episode in changes])
        for title, picture in drawn(chart for chart in charts if chart.title in PICTURES).items():
            contents[PICTURES[title]] = "markdown", title, as_picture(title, picture)
        phase = "train" if plan.trains else self._resolved.evaluated[0]
        samples = read_samples(directory.path, phase, len(metrics))
        table = as_table(extremes_by_prompt(samples, LONGEST_TEXT)[:PROMPTS_SHOWN])
        contents["samples"] = "markdown", f"Samples of episode {len(metrics)}", table
        with self._lock:
            contents["time"] = "table", "Where the time went", json.dumps(self._time_spent.rows())
            times, diagnoses = list(self._times), self._stragglers.in_words()
        if picture := heat_map(times):
            contents["ranks"] = "markdown", "How each rank spent each step", as_picture("Ranks", picture)
            text = "\n\n".join(textwrap.fill(" ".join(diagnosis.split()), 100) for diagnosis in diagnoses)
            contents["verdicts"] = "markdown", "Whether a rank holds the others up", as_code_block(text)
        return contents
