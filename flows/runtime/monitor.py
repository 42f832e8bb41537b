"""The `Monitor` reads the signs after each episode, tells what is new, and ends the loop if a collapse must."""

import logging
import shlex

from conf.steering import NOTED, topic_of
from flows.health.findings import Finding, first_collapse, new_findings, read_findings, standing
from flows.health.history import History
from flows.health.samples import Sample
from flows.health.signs import readings_of
from flows.process.errors import Collapsed
from flows.report.observer import Observer
from flows.runtime.inputs import ResolvedRun
from flows.runtime.results import Results
from flows.store import durable
from flows.store.samples import sample_file

log = logging.getLogger("rota")


class LearningCollapsed(Collapsed):
    """The loop has ended at a collapse. `flows/runtime/rollback.py` may take the run back."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.describe())
        self.finding = finding


class Monitor:
    def __init__(self, resolved: ResolvedRun, results: Results, observer: Observer) -> None:
        self._resolved, self._results, self._observer = resolved, results, observer
        self._examined, self._was_collapsed = -1, False
        self._onsets: list[int] = []  # of the signs that hold
        self.suspect_from: int | None = None  # the earliest onset that a collapse has, or could turn out to have

    def examine(self) -> None:
        """Examine the newest episode. This may be repeated, so a resume finds what a killed run had not yet stored."""
        resolved, rows = self._resolved, list(self._results.history.values())
        if len(rows) == self._examined or not resolved.plan.trains:
            return
        self._examined, history = len(rows), History(rows, resolved.config, resolved.directory.metadata())
        readings, findings = readings_of(history), read_findings(resolved.directory)
        for finding in list(new_findings(history, readings, findings, self._samples)):
            self._tell(finding)
            findings.append(finding)

        collapses = [one for one in standing(findings, readings) if one.severity == "collapse"]
        can_collapse = [one for one in readings if one.is_severe is not None]
        self._onsets = [one.onset for one in collapses] + [one.onset for one in can_collapse if one.severity]
        to_come = [one.onset for one in can_collapse] if len(rows) < resolved.last_episode else []
        self.suspect_from = min([*self._onsets, *to_come], default=None)
        if collapse := first_collapse(list(filter(self._must_end_at, collapses))):
            raise LearningCollapsed(collapse)
        if collapses and not self._was_collapsed and len(rows) < resolved.last_episode:
            command = f"python -m flows.resume {shlex.quote(str(resolved.directory.path))} health.on_collapse=rollback"
            log.warning("The run goes on, collapsed. To undo that, stop it, and then: %s", command)
        self._was_collapsed = bool(collapses)

    def diverged(self) -> Finding:
        """Return the finding for an episode that met NaN. The update before it has most likely caused that."""
        directory, episode = self._resolved.directory, len(self._results.history) + 1
        history = History([], self._resolved.config, directory.metadata())
        message = f"The logits or the gradients are NaN or infinite. Try {history.lower_rate()}."
        onset = max(min([episode - 1, *self._onsets]), 1)
        finding = Finding(episode, "not_finite", "collapse", onset, message, None, len(history.metadata.rollbacks))
        if finding not in read_findings(directory):
            self._tell(finding)
        return finding

    def _samples(self, phase: str) -> list[Sample]:
        return durable.JsonLines(sample_file(self._resolved.directory.path, phase, self._examined)).salvage()[0]

    def _tell(self, finding: Finding) -> None:
        self._resolved.directory.health.append(finding.as_json())
        lines = [finding.describe()]
        if finding.sample:
            lines += [f"  {name}: {' '.join(text.split())}" for name, text in finding.sample.items()]
        log.warning("%s", "\n".join(lines))
        self._observer.noticed(finding)

    def _must_end_at(self, collapse: Finding) -> bool:
        """A run that was stopped goes on once its user has answered the collapse with a change of settings."""
        keys = [
            key for one in self._resolved.metadata.changes if one.episode > collapse.episode for key in one.settings
        ]
        is_answered = any(topic_of(key) not in (None, "evaluation") and not NOTED.fullmatch(key) for key in keys)
        action = self._resolved.config.health.on_collapse
        return action == "rollback" or (action == "stop" and not is_answered)
