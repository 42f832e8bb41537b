"""`write_report` makes the self-contained `report.html` and `trace.json` from the run directory alone."""

import json
from pathlib import Path
from statistics import fmean, median
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from conf.errors import Refusal
from flows.analysis.times import Record, episode_steps, measured_steps, steady_episodes
from flows.plan.estimates.nodes import slots_in_words
from flows.report.charts import charts_of, marks_of
from flows.report.drawing import drawn
from flows.report.headlines import collapse_in_words, headlines, progress
from flows.report.history import History
from flows.report.observer import Observer
from flows.report.sample_rows import Exchange, before_and_after, best_and_worst, by_prompt
from flows.report.side_by_side import SideBySide
from flows.report.thumbnails import Embedded
from flows.report.time_views import TimeSpent, heat_map, last_episodes, timeline
from flows.report.trace import trace
from flows.store import durable
from flows.store.directory import RunDirectory
from flows.store.samples import sample_episodes

TIMELINE_EPISODES = 2
SAMPLE_SETS = 8  # of each phase, spread over the run
PROMPTS_COMPARED = 6
EXTREMES = 3
LONGEST_TEXT = 4000


class ReportAtTheEnd(Observer):
    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory

    def close(self) -> None:
        write_report(History(self._directory))


def write_report(run: History, comparison: SideBySide | None = None) -> Path:
    folder, html = run.directory.path, render_report(run, comparison)
    try:
        durable.write_file(folder / "report.html", html)
        durable.write_file(folder / "trace.json", json.dumps(trace(run.steps), separators=(",", ":")))
    except OSError as error:
        raise Refusal(f"The report cannot be written to '{folder}': {error.strerror}.") from error
    return folder / "report.html"


def render_report(run: History, comparison: SideBySide | None = None) -> str:
    directory, metrics, steps, plan = run.directory, run.metrics, run.steps, run.plan
    timed, predicted = episode_steps(steps), predicted_and_measured(plan, run.whole.metrics, steps)
    ahead = (plan["rounds"] or {}).get("max_staleness", 0)
    page = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    return page.get_template("report.html.j2").render(
        name=f"{directory.path.name}, task {run.task}" if run.task else directory.path.name,
        workflow=plan["workflow"],
        slots=slots_in_words(plan["total_gpus"], plan["hardware"]["device"]),
        progress=progress(run),
        minutes=sum(row["seconds"] for row in metrics) / 60,
        headlines=headlines(run),
        collapse=collapse_in_words(run),
        findings=run.findings,
        diagnoses=run.stragglers.diagnoses(),
        all_clear=run.stragglers.all_clear(),
        heat_map=heat_map(run.times),
        comparison=comparison,
        overlaid=drawn(comparison.charts() if comparison else []).values(),
        charts=drawn(charts_of(metrics, run.baseline, run.phases, marks_of(run))).values(),
        changes=run.changes_in_words(),
        timeline=timeline(last_episodes(timed, TIMELINE_EPISODES, ahead)),
        time_spent=_time_spent(steps, with_seconds=not predicted),
        memory=_memory(timed),
        predicted=predicted,
        assumed=what_it_assumed(plan, run.whole.metrics),
        on_cpu=plan["hardware"]["device"] == "cpu",
        highlights=_highlights(run),
        sample_sets=_sample_sets(run),
        embedded=Embedded(directory.images),
        settings=run.metadata.settings,
    )


def _time_spent(steps: list[Record], with_seconds: bool) -> list[dict[str, str]]:
    """Return each step's share of the time. It has seconds only where no other table gives the step some."""
    rows = []
    for row in TimeSpent().add(steps).rows():
        seconds = {"mean s an episode": row["seconds an episode"]} if with_seconds else {}
        rows.append({"step": row["step"], **seconds, "share of the run": row["share"]})
    return rows


def _memory(steps: list[dict[str, Any]]) -> list[dict[str, str]]:
    runs = [step for step in steps if step["kind"] == "run" and step["slots"] and step["estimated_peak_bytes"]]
    runs = [step for step in runs if step["ranks"]]  # a stage that had no rows called no rank
    rows = []
    for stage in dict.fromkeys(step["stage"] for step in runs):
        own = [step for step in runs if step["stage"] == stage]
        measured = max(rank.get("device_bytes") or rank["peak_bytes"] for step in own for rank in step["ranks"])
        estimated = max(step["estimated_peak_bytes"] for step in own)
        peaks = {"estimated peak": estimated, "measured peak": measured}
        rows.append({"stage": stage} | {name: f"{size / 2**30:.2f} GiB" for name, size in peaks.items()})
    return rows


def _highlights(run: History) -> dict[str, list[Exchange]]:
    directory, phases = run.directory, run.phases
    episodes = {phase: sample_episodes(directory.path, phase) for phase in ("train", *phases)}
    sets = {}
    for phase in (phase for phase in phases if len(episodes[phase]) > 1):
        ends = episodes[phase][0], episodes[phase][-1]
        first, last = (run.samples(phase, episode) for episode in ends)
        title = f"Before and after: held out{_set_name(phase)}, {_when(ends[0])} and {_when(ends[1])}"
        sets[title] = before_and_after(first, last, LONGEST_TEXT)[:PROMPTS_COMPARED]
    for phase in ["train"] if episodes["train"] else filter(episodes.get, phases):
        samples = run.samples(phase, episodes[phase][-1])
        among = f"of the {len(samples)} samples kept{_set_name(phase)}, {_when(episodes[phase][-1])}"
        sets[f"Best {among}"], sets[f"Worst {among}"] = best_and_worst(samples, EXTREMES, LONGEST_TEXT)
    return {title: exchanges for title, exchanges in sets.items() if exchanges}


def _sample_sets(run: History) -> dict[str, list[Exchange]]:
    sets = {}
    for phase in (*run.phases, "train"):
        title = "Training" if phase == "train" else f"Held out{_set_name(phase)}"
        episodes = sample_episodes(run.directory.path, phase)
        last = len(episodes) - 1
        spread = {episodes[round(index * last / (SAMPLE_SETS - 1))] for index in range(SAMPLE_SETS) if episodes}
        for episode in sorted(spread, reverse=True):
            sets[f"{title}, {_when(episode)}"] = by_prompt(run.samples(phase, episode), LONGEST_TEXT)
    return sets


def _set_name(phase: str) -> str:
    return f" ({phase.removeprefix('eval_')})" if phase.startswith("eval_") else ""


def _when(episode: int) -> str:
    return f"episode {episode}" if episode else "before training"


def predicted_and_measured(plan: Record, metrics: list[Record], steps: list[Record]) -> list[dict[str, str]]:
    """Return a row for the episode and one for each step, or none if the plan was stored without times."""
    episodes = steady_episodes(metrics, steps)
    if not (plan.get("seconds_per_episode") and episodes):
        return []
    measured = measured_steps(episodes)
    rows = [_time_row("an episode", plan["seconds_per_episode"], median(row["seconds"] for row, _ in episodes))]
    planned = [step for step in plan["steps"] if step["id"] in measured]
    return rows + [_time_row(step["id"], step["seconds"], measured[step["id"]]) for step in planned]


def what_it_assumed(plan: Record, metrics: list[Record]) -> str:
    time = plan.get("time")
    if not time:
        return ""
    rates = f"rates fitted to {time['calibrated_on']}" if time["calibrated_on"] else f"the profile '{time['profile']}'"
    lengths = [row["response_length"] for row in metrics if row.get("response_length")]
    actual = f" They had {fmean(lengths):,.0f}." if lengths else ""
    return (
        f"The prediction took {rates}, prompts of {time['prompt_tokens']:,.0f} tokens and responses of "
        f"{time['response_tokens']:,.0f}.{actual} For a closer one, give this run as plan.calibrate_from."
    )


def _time_row(name: str, predicted: float, measured: float) -> dict[str, str]:
    error = f"{predicted / measured - 1:+.0%}" if measured >= 0.005 else ""
    return {"step": name, "predicted s": f"{predicted:.2f}", "median s": f"{measured:.2f}", "error": error}
