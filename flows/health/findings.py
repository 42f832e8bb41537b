"""A `Finding` is a line of `health.jsonl`. This module makes the new ones, and says which of the stored ones stand."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import product
from typing import Any

from flows.health.history import History
from flows.health.reading import Reading, Severity
from flows.health.samples import SHOWN_BY_A_SAMPLE, Sample, response_of
from flows.health.signs import readings_of
from flows.store.continuity import stored_config
from flows.store.directory import RunDirectory
from flows.store.prompt_scores import excerpt
from flows.store.samples import piece_text

LONGEST_TEXT = 500  # characters of a sample's prompt or response
PAID_FOR = ("kl_runaway", "entropy_collapse", "responses_alike", "reward_part_takes_over", "repetition", "length_limit")


@dataclass(frozen=True)
class Finding:
    episode: int  # in which it was noticed
    sign: str
    severity: Severity
    onset: int  # the first episode whose update is suspect
    message: str
    sample: dict[str, str] | None = None  # a `prompt` and a `response`
    rollbacks: int = 0  # that the run had made before
    task: str | None = None  # if only that task's metrics show it
    action: str | None = None  # the rollback that has undone its episode. It is in `run.json`, and not in the line

    def describe(self) -> str:
        kind = f"{self.severity.capitalize()} at episode {self.episode}"
        return f"{kind} ({self.sign}, since episode {self.onset}): {self.message}"

    def as_json(self) -> dict[str, Any]:
        return {
            name: value for name, value in asdict(self).items() if name != "action" and (self.task or name != "task")
        }


def read_findings(directory: RunDirectory) -> list[Finding]:
    """Return the stored findings, less the lines that are damaged."""
    rows, _ = directory.health.salvage()
    if not rows:
        return []
    metadata, findings = directory.metadata(), []
    for row in filter(_is_a_finding, rows):
        finding = Finding(**{item.name: row[item.name] for item in fields(Finding) if item.name in row})
        rollback = metadata.rollback_that_undid(finding.episode, finding.rollbacks)
        findings.append(replace(finding, action=rollback.describe()) if rollback else finding)
    return findings


def standing_collapse(directory: RunDirectory) -> Finding | None:
    """Return the collapse that the run is in, or has ended in."""
    findings = read_findings(directory)
    if not any(one.severity == "collapse" and not one.action for one in findings):
        return None
    history = History(directory.metrics.salvage()[0], stored_config(directory), directory.metadata())
    return first_collapse(standing(findings, readings_of(history)))


def standing(findings: Sequence[Finding], readings: Sequence[Reading]) -> list[Finding]:
    """Return the findings that no rollback has undone, and whose sign has not ended since."""

    def stands(finding: Finding) -> bool:
        own = [reading for reading in readings if (reading.sign, reading.task) == (finding.sign, finding.task)]
        return not all(reading.has_ended_since(finding.episode, finding.severity) for reading in own)

    return [finding for finding in findings if not finding.action and stands(finding)]


def first_collapse(findings: Sequence[Finding]) -> Finding | None:
    return min((one for one in findings if one.severity == "collapse"), key=lambda one: one.onset, default=None)


def new_findings(
    history: History, readings: Sequence[Reading], stored: Sequence[Finding], samples_of: Callable[[str], list[Sample]]
) -> Iterator[Finding]:
    """Yield each sign that holds in the newest episode, unless it stands already with that severity or a higher one.

    What stands for the whole run is not told again for each task.
    """
    episode, told = len(history.rows), {(one.sign, one.severity, one.task) for one in standing(stored, readings)}
    for reading in sorted(readings, key=lambda reading: reading.severity != "collapse"):
        sign, severity, task = reading.sign, reading.severity, reading.task
        is_told = told.intersection(product([sign], (severity, "collapse"), (task, None)))
        if severity and reading.episodes[-1] == episode and not is_told:
            told.add((sign, severity, task))
            samples = [sample for sample in samples_of(reading.phase) if not task or sample.get("task") == task]
            message, rollbacks = f"{reading.evidence} {reading.advice}", len(history.metadata.rollbacks)
            yield Finding(episode, sign, severity, reading.onset, message, _evidence(sign, samples), rollbacks, task)


def _evidence(sign: str, samples: list[Sample]) -> dict[str, str] | None:
    """Return a sample that shows `sign`: the best one where the reward may be paying for it, and else the worst."""
    showing = list(filter(SHOWN_BY_A_SAMPLE.get(sign, bool), samples)) or samples
    if not showing:
        return None
    sample = (max if sign in PAID_FOR else min)(showing, key=_score)
    turns = sample.get("transcript")
    response = "".join(map(piece_text, turns[1:])) if turns else response_of(sample)
    return {"prompt": excerpt(sample.get("prompt") or "", LONGEST_TEXT), "response": excerpt(response, LONGEST_TEXT)}


def _score(sample: Sample) -> float:
    score = sample.get("score")
    if score is None:
        score = sample.get("counted_as")
    return float(score or 0.0)


def _is_a_finding(row: dict[str, Any]) -> bool:
    kinds = {"episode": int, "onset": int, "sign": str, "message": str, "severity": str}
    return all(isinstance(row.get(name), kind) for name, kind in kinds.items())
