"""What the terminal shows: a line for each episode, a live bar where there is a terminal, and a closing summary."""

import logging
import statistics
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from flows.analysis.stragglers import Stragglers
from flows.process.errors import printable
from flows.report.observer import Observer
from flows.store.directory import RunDirectory
from flows.store.samples import read_samples

HEADLINE = {
    "reward_mean": "reward",
    "kl": "KL",
    "policy_loss": "loss",
    "reward_loss": "loss",
    "accuracy": "accuracy",
    "eval_reward_mean": "held-out reward",
    "eval_loss": "held-out loss",
    "eval_accuracy": "held-out accuracy",
}
SAMPLES_SHOWN = 4
LONGEST_SAMPLE = 300

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
log = logging.getLogger("rota")


class TerminalHandler(logging.Handler):
    """Prints above the live bar."""

    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        console.print(
            printable(("Warning: " if warns else "") + record.getMessage()), style="yellow" if warns else None
        )


class EpisodeLines(Observer):
    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._seconds: list[float] = []
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            TextColumn("{task.fields[figures]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("starting the workers", total=total, completed=done, figures="")
        if console.is_terminal:
            self._bar.start()

    def step_started(self, title: str) -> None:
        self._bar.update(self._task, description=title)

    def episode_finished(self, metrics: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        self._seconds = [*self._seconds[-9:], metrics["seconds"]]
        left = timedelta(seconds=round(statistics.median(self._seconds) * (self._total - metrics["episode"])))
        episode = f"{metrics['episode']}/{self._total}"
        log.info("episode %s  %s  %.1f s  %s left", episode, headline(metrics), metrics["seconds"], left)
        self._bar.update(self._task, completed=metrics["episode"], figures=f"{headline(metrics)}  {left} left")

    def close(self) -> None:
        if console.is_terminal:
            self._bar.stop()


class StragglerWarnings(Observer):
    """Warns once of each verdict, when it first holds."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self._stragglers = Stragglers(plan)

    def episode_finished(self, metrics: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        for verdict in self._stragglers.add(steps):
            log.warning("%s", verdict)


def headline(metrics: dict[str, Any], separator: str = "  ") -> str:
    shown = {label: metrics[name] for name, label in HEADLINE.items() if metrics.get(name) is not None}
    shown |= {
        name.removeprefix("eval_").replace("_at_", "@"): value
        for name, value in metrics.items()
        if name.startswith("eval_pass_at_") and value is not None
    }
    if "KL" in shown:  # a policy gradient's loss says little
        shown.pop("loss", None)
    return separator.join(f"{label} {value:.3f}" for label, value in shown.items())


def summary(directory: RunDirectory) -> str:
    last = directory.metrics.read()[-1]
    lines = _before_and_after(directory, last["episode"])
    if baseline := directory.metadata().get("baseline"):
        final = {name: value for name, value in last.items() if name in baseline}
        lines += [f"Before: {headline(baseline)}", f"After:  {headline(final)}"]
    return "\n".join(["", *lines, *places(directory)])


def places(directory: RunDirectory) -> list[str]:
    """Where the results are, as far as they exist."""
    paths = {
        "Run directory": directory.path,
        "Report": directory.path / "report.html",
        "Exported model": directory.export,
    }
    return [f"{name}: {path}" for name, path in paths.items() if path.exists()]


def _before_and_after(directory: RunDirectory, episode: int) -> list[str]:
    def short(value: Any) -> str:
        text = " ".join(str(value[-1]["content"] if isinstance(value, list) else value).split())
        return text if len(text) <= LONGEST_SAMPLE else text[:LONGEST_SAMPLE] + "..."

    pairs = zip(read_samples(directory.path, "eval", 0), read_samples(directory.path, "eval", episode), strict=False)
    by_prompt = {before["group_id"]: (before, after) for before, after in pairs if "finish_reason" in before}
    lines = []
    for before, after in list(by_prompt.values())[:SAMPLES_SHOWN]:
        lines += [
            short(before["prompt"]),
            f"  before: {short(before['response'])}",
            f"  after:  {short(after['response'])}",
        ]
    return [*lines, ""] if lines else []
