"""This module writes the terminal's line for each episode, and the closing summary."""

import logging
import re
import statistics
from datetime import timedelta
from typing import Any

from flows.analysis.stragglers import Stragglers
from flows.report.observer import Observer
from flows.report.progress import activity
from flows.store.directory import RunDirectory
from flows.store.samples import read_samples, sample_file

HEADLINE = {
    "reward_mean": "reward",
    "kl": "KL",
    "policy_loss": "loss",
    "reward_loss": "loss",
    "accuracy": "accuracy",
    "reverse_kl": "reverse KL",
    "eval_reverse_kl": "held-out reverse KL",
    "eval_reward_mean": "held-out reward",
    "eval_loss": "held-out loss",
    "eval_accuracy": "held-out accuracy",
}
NAMED_SET = re.compile(r"eval_(\w+)_(reward_mean|loss|accuracy|reverse_kl)")
PASS_AT_K = re.compile(r"eval_(?:(\w+)_)?pass_at_(\w+)")
SAMPLES_SHOWN = 4
LONGEST_SAMPLE = 300

log = logging.getLogger("rota")


class EpisodeLines(Observer):
    """`EpisodeLines` logs a line for each episode, and before the first for each model and for the baseline."""

    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._seconds: list[float] = []
        self._told: set[str] = set()
        activity.update(total=total, completed=done)

    def step_started(self, title: str) -> None:
        activity.update(title)
        heading, _, step = title.partition(" / ")
        if heading == "start" and step.startswith("load "):
            self._tell_once(f"Loading {step.removeprefix('load ')}.")
        elif heading.startswith("episode 0 "):
            self._tell_once("Evaluating the model before training.")

    def episode_finished(self, metrics: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        self._seconds = [*self._seconds[-9:], metrics["seconds"]]
        left = timedelta(seconds=round(statistics.median(self._seconds) * (self._total - metrics["episode"])))
        episode = f"{metrics['episode']}/{self._total}"
        figures = headline(metrics) + (f"  {metrics['rounds']} rounds" if metrics.get("rounds", 1) > 1 else "")
        log.info("episode %s  %s  %.1f s  %s left", episode, figures, metrics["seconds"], left)
        activity.update(completed=metrics["episode"], figures=f"{headline(metrics)}  {left} left")
        activity.be_patient()

    def _tell_once(self, line: str) -> None:
        if line not in self._told:
            self._told.add(line)
            log.info("%s", line)


class StragglerWarnings(Observer):
    """`StragglerWarnings` warns of each hardware diagnosis once, when it first holds."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self._stragglers = Stragglers(plan)

    def episode_finished(self, metrics: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        for diagnosis in self._stragglers.add(steps):
            log.warning("%s", diagnosis)


def headline(metrics: dict[str, Any], separator: str = "  ") -> str:
    shown = {label: metrics[name] for name, label in HEADLINE.items() if metrics.get(name) is not None}
    shown |= {
        f"held-out {found[1]} {found[2].removesuffix('_mean')}": value
        for name, value in metrics.items()
        if (found := NAMED_SET.fullmatch(name)) and value is not None and _is_a_set(found[1], metrics)
    }
    shown |= {
        f"{found[1] or ''} pass@{found[2]}".lstrip(): value
        for name, value in metrics.items()
        if (found := PASS_AT_K.fullmatch(name)) and value is not None
    }
    if "KL" in shown or "reverse KL" in shown:  # a policy gradient's loss says little
        shown.pop("loss", None)
    return separator.join(f"{label} {value:.3f}" for label, value in shown.items())


def _is_a_set(name: str, metrics: dict[str, Any]) -> bool:
    """Tell a held-out set from a part or extra of `models.reward`, which counts no failures of its own."""
    return not name.endswith("reward") or f"eval_{name}_reward_failures" in metrics


def summary(directory: RunDirectory) -> str:
    last = directory.metrics.read()[-1]
    lines = _before_and_after(directory, last["episode"])
    if baseline := directory.metadata().baseline:
        before = headline(baseline)
        if rescaled := directory.metadata().rescaled:
            before = f"not comparable, since the evaluation changed at episode {max(rescaled)}"
        final = {name: value for name, value in last.items() if name.startswith("eval_")}
        lines += [f"Before: {before}", f"After:  {headline(final)}"]
    return "\n".join(["", *lines, *places(directory)])


def places(directory: RunDirectory) -> list[str]:
    """Return a line for the path of each result that exists."""
    report = directory.path / "report.html"
    paths = {"Run directory": directory.path, "Report": report, "Exported model": directory.export}
    return [f"{name}: {path}" for name, path in paths.items() if path.exists()]


def _before_and_after(directory: RunDirectory, episode: int) -> list[str]:
    def short(value: Any) -> str:
        text = " ".join(str(value[-1]["content"] if isinstance(value, list) else value).split())
        return text if len(text) <= LONGEST_SAMPLE else text[:LONGEST_SAMPLE] + "..."

    phases = ["eval", *(f"eval_{name}" for name in directory.settings()["runtime"]["eval_sets"])]
    phase = next((phase for phase in phases if sample_file(directory.path, phase, episode).exists()), "eval")
    pairs = zip(read_samples(directory.path, phase, 0), read_samples(directory.path, phase, episode), strict=False)
    by_prompt = {
        before["group_id"]: (before, after)
        for before, after in pairs
        if "finish_reason" in before and before["prompt"] and before["prompt"] == after["prompt"]
    }
    lines = []
    for before, after in list(by_prompt.values())[:SAMPLES_SHOWN]:
        lines.append(short(before["prompt"]))
        lines += [f"  before: {short(before['response'])}", f"  after:  {short(after['response'])}"]
    return [*lines, ""] if lines else []
