"""This module writes to the terminal: a live bar or a line after a silence, each episode's line, and a summary."""

import logging
import re
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from itertools import zip_longest
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn

from flows.analysis.stragglers import Stragglers
from flows.health.findings import read_findings
from flows.health.way_back import verdict
from flows.process.errors import printable
from flows.report.benchmarks import benchmark_scores
from flows.report.observer import Observer
from flows.store.best import no_evaluation_beats_the_start
from flows.store.directory import RunDirectory
from flows.store.samples import read_samples, sample_file
from flows.store.task_metrics import tasks_in
from stages.batch import indices_by_key
from stages.images.references import without_images

FIRST_SILENCE_S, LONGEST_SILENCE_S = 10.0, 120.0  # it doubles from one line to the next

# A notebook gets plain lines, since rich would make an HTML output of each.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)
log = logging.getLogger("rota")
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


class TerminalHandler(logging.Handler):
    """A `TerminalHandler` prints log records above the live bar."""

    def emit(self, record: logging.LogRecord) -> None:
        activity.spoke()
        prefix, style = ("Warning: ", "yellow") if record.levelno >= logging.WARNING else ("", None)
        console.print(printable(prefix + record.getMessage()), style=style)


class Activity:
    """An `Activity` is what the run is doing now. It is displayed only within `shown`."""

    _description: str
    _task: TaskID

    def __init__(self) -> None:
        columns = [TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[figures]}")]
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(),
            *columns,
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,  # it would make a line of each update of a download's own bar
        )
        self._reset()

    def update(self, description: str | None = None, **bar: Any) -> None:
        """Change the description. `bar` may hold the `total`, what is `completed`, and `figures` to show."""
        self._description = description or self._description
        self._bar.update(self._task, description=self._description, **bar)

    def spoke(self) -> None:
        self._spoke_at = time.monotonic()

    def be_patient(self) -> None:
        """Allow the longest silence, since the episodes' own lines now show that the run is alive."""
        self._silence_s = LONGEST_SILENCE_S

    @contextmanager
    def shown(self) -> Iterator[None]:
        self._reset()
        if console.is_terminal and not console.is_dumb_terminal and not in_a_notebook():
            with self._bar:
                yield
            return
        ended = threading.Event()
        thread = threading.Thread(target=self._break_silences, args=[ended], name="progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _reset(self) -> None:
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
        self._description, self._silence_s, self._began = "starting", FIRST_SILENCE_S, time.monotonic()
        self._task = self._bar.add_task(self._description, total=None, figures="")
        self.spoke()

    def _break_silences(self, ended: threading.Event) -> None:
        while not ended.wait(self._silence_s / 20):
            if time.monotonic() - self._spoke_at >= self._silence_s:
                elapsed = timedelta(seconds=round(time.monotonic() - self._began))
                console.print(printable(f"{elapsed}  {self._description} ..."))
                self._silence_s = min(2 * self._silence_s, LONGEST_SILENCE_S)
                self.spoke()


activity = Activity()


@contextmanager
def showing_progress(on_stderr: bool = False) -> Iterator[None]:
    """Show Rota's messages. The calling program's log files get them too, but its console would only repeat them."""
    consoles = (sys.stdout, sys.stderr)
    log_files = [one for one in logging.root.handlers if getattr(one, "stream", None) not in consoles]
    with ExitStack() as stack:
        stack.callback(setattr, console, "stderr", console.stderr)
        stack.callback(setattr, log, "propagate", log.propagate)
        stack.callback(log.setLevel, log.level)
        console.stderr, log.propagate = on_stderr, False
        log.setLevel(logging.INFO)
        for handler in (TerminalHandler(), *log_files):
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
        with activity.shown():
            yield


def in_a_notebook() -> bool:
    return "ipykernel" in sys.modules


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

    def went_back(self, episode: int) -> None:
        activity.update(completed=episode, figures="")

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
        task: metrics[name]
        for task in tasks_in([metrics])
        if metrics.get(name := f"task_{task}_reward_mean") is not None
    }
    shown |= {
        f"held-out {found[1].removeprefix('task_')} {found[2].removesuffix('_mean')}": value
        for name, value in metrics.items()
        if (found := NAMED_SET.fullmatch(name)) and value is not None and _is_a_set(found[1], metrics)
    }
    shown |= {
        f"{(found[1] or '').removeprefix('task_')} pass@{found[2]}".lstrip(): value
        for name, value in metrics.items()
        if (found := PASS_AT_K.fullmatch(name)) and value is not None
    }
    for scores in benchmark_scores(metrics, most=2).values():
        shown |= {name.removeprefix("eval_"): metrics[name] for name in scores if metrics[name] is not None}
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
        if unbeaten := no_evaluation_beats_the_start(directory, directory.settings()["workflow"]["best"]):
            lines.append(unbeaten)
    findings = [one for one in read_findings(directory) if not one.action]
    lines += [rollback.describe() for rollback in directory.metadata().rollbacks]
    if findings:
        noticed = (f"{one.sign} ({one.severity} at episode {one.episode})" for one in findings)
        lines.append(f"Health: {', '.join(noticed)}")
    return "\n".join(["", *lines, *places(directory), *verdict(directory)])


def places(directory: RunDirectory) -> list[str]:
    """Return a line for the path of each result that exists."""
    report = directory.path / "report.html"
    paths = {"Run directory": directory.path, "Report": report, "Exported model": directory.export}
    return [f"{name}: {path}" for name, path in paths.items() if path.exists()]


def _before_and_after(directory: RunDirectory, episode: int) -> list[str]:
    def short(value: Any) -> str:
        text = " ".join(without_images(str(value[-1]["content"] if isinstance(value, list) else value)).split())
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
    of_each_task = indices_by_key(before.get("task") for before, _ in by_prompt.values())
    in_turn = [place for places in zip_longest(*of_each_task) for place in places if place is not None]
    for before, after in map(list(by_prompt.values()).__getitem__, in_turn[:SAMPLES_SHOWN]):
        lines.append(short(before["prompt"]))
        lines += [f"  before: {short(before['response'])}", f"  after:  {short(after['response'])}"]
    return [*lines, ""] if lines else []
