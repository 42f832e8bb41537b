"""`Pages` gathers what each of the viewer's templates shows. A method is named after its page."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, ValidationError
from starlette.datastructures import QueryParams

from conf.errors import Refusal
from flows.health.samples import SAMPLE_SIGNS
from flows.report.charts import Chart, charts_of, marks_of, other_charts
from flows.report.headlines import main_score
from flows.report.sample_rows import flattened
from flows.report.side_by_side import SideBySide
from flows.store.prompt_scores import prompt_key
from flows.store.samples import sample_episodes, sample_file
from flows.view.prompts import PassRates, mean_score
from flows.view.reading import Deadline
from flows.view.runs import NotFound, Run, RunFolder, readable
from flows.view.sample_files import sample_at, samples_in
from flows.view.search import Found, SampleQuery, search
from flows.view.tokens import tokens_of

Context = dict[str, Any]
Query = TypeVar("Query", bound=BaseModel)
PROMPTS_A_PAGE, DRAWS_A_PAGE, FALLS_SHOWN = 50, 8, 3
FINISH_REASONS = ("stop", "length", "error")


class BadQuery(Refusal):
    pass


class PromptQuery(BaseModel):
    phase: str = ""
    pass_score: FiniteFloat | None = None
    solved: Literal["", "never", "sometimes", "always"] = ""
    text: str = ""
    episode: int | None = None
    key: str = ""
    page: int = Field(1, ge=1)


class SamplePlace(BaseModel):
    phase: str
    episode: int = Field(ge=0)
    row: int = Field(ge=0)
    shade: str = ""


@dataclass(frozen=True)
class Listed:
    """A `Listed` is a line of the list of runs."""

    name: str
    run: Run | None = None
    problem: str = ""
    score: tuple[str, float | None, float] | None = None  # see `main_score`


class Pages:
    """One `Pages` serves one request."""

    def __init__(self, folder: RunFolder, parameters: QueryParams, deadline: Deadline) -> None:
        self._folder, self._parameters, self._deadline = folder, parameters, deadline

    def runs(self) -> Context:
        return {"listed": [self._listed(name) for name in self._deadline.until(self._folder.names())]}

    def compare(self) -> Context:
        listed = [self._listed(name) for name in dict.fromkeys(self._parameters.getlist("run"))]
        if len(listed) < 2:
            raise BadQuery("A comparison takes two runs or more. Tick them in the list of runs.")
        runs = [one.run for one in listed if one.run]
        if len(runs) < 2:
            raise Refusal("\n".join(one.problem for one in listed if one.problem))
        comparison = SideBySide([run.history for run in runs], [run.title for run in runs])
        tasks = [task for task in runs[0].history.tasks if all(task in run.history.tasks for run in runs)]
        return {"listed": listed, "comparison": comparison, "tasks": tasks, "task": runs[0].history.task}

    def run(self) -> Context:
        run = self._run()
        history = run.history
        charts = charts_of(history.metrics, history.baseline, history.phases, marks_of(history))
        rates = PassRates(run, "train", _pass_score(run), self._deadline)
        falls = [] if self._deadline.was_missed else rates.falls()
        return {"run": run, "charts": charts, "others": other_charts(history, charts), "falls": falls[:FALLS_SHOWN]}

    def prompts(self) -> Context:
        run, query, rates = self._pass_rates()
        prompts = list(rates.prompts.values())
        counts = Counter(prompt.solved for prompt in prompts)
        if query.solved:
            prompts = [prompt for prompt in prompts if prompt.solved == query.solved]
        if query.episode is not None:
            prompts = [prompt for prompt in prompts if query.episode in prompt.episodes]
        if query.text:
            prompts = [prompt for prompt in prompts if query.text.lower() in prompt.excerpt.lower()]
        prompts.sort(key=lambda prompt: (prompt.rate, -prompt.attempts))
        series = {"all prompts": [(episode, whole.rate) for episode, (whole, _) in rates.by_episode.items()]}
        others = [(episode, rest.rate) for episode, (_, rest) in rates.by_episode.items() if rest.attempts]
        if others != series["all prompts"]:
            series["without those never solved"] = others
        end = query.page * PROMPTS_A_PAGE
        return {
            **_of_phase(run, query),
            "rates": rates,
            "counts": counts,
            "chart": Chart("Pass rate", series, marks_of(run.history), is_a_share=True),
            "falls": rates.falls()[:FALLS_SHOWN] if query.phase == "train" and not self._deadline.was_missed else [],
            "dropped": sum(row.get("groups_dropped") or 0 for row in run.history.metrics),
            "matching": len(prompts),
            "prompts": prompts[end - PROMPTS_A_PAGE : end],
            "has_more": len(prompts) > end,
        }

    def prompt(self) -> Context:
        run, query, rates = self._pass_rates()
        draws = rates.draws_of(query.key)
        if not draws and not self._deadline.was_missed:
            raise NotFound("No finished episode of this run has drawn that prompt.")
        passes = [(episode, rates.passes(draw) / len(draw.scores)) for episode, draw in draws]
        means = [(episode, mean) for episode, draw in draws if (mean := mean_score(draw)) is not None]
        marks, end = marks_of(run.history), query.page * DRAWS_A_PAGE
        shown = [
            (episode, draw, _group(run, query.phase, episode, draw.group_id))
            for episode, draw in draws[::-1][end - DRAWS_A_PAGE : end]
        ]
        return {
            **_of_phase(run, query),
            "rates": rates,
            "passes": sum(rates.passes(draw) for _, draw in draws),
            "attempts": sum(len(draw.scores) for _, draw in draws),
            "charts": [
                Chart("Pass rate", {"passed": passes}, marks, is_a_share=True),
                Chart("Mean score", {"score": means}, marks),
            ],
            "drawn": len(draws),
            "draws": shown,
            "example": next((group[0].sample for _, _, group in shown if group), None),
            "has_more": len(draws) > end,
        }

    def samples(self) -> Context:
        run, query = self._run(), self._query(SampleQuery)
        query.phase = _phase(run, query.phase)
        if query.sign and query.sign not in SAMPLE_SIGNS:
            raise BadQuery(f"A sample shows no sign '{query.sign}'. The signs are {', '.join(SAMPLE_SIGNS)}.")
        results = search(run, query, self._deadline)
        return {**_of_phase(run, query), "results": results, "signs": SAMPLE_SIGNS, "finish_reasons": FINISH_REASONS}

    def sample(self) -> Context:
        run, place = self._run(), self._query(SamplePlace)
        phase = _phase(run, place.phase)
        is_finished = place.episode <= run.last_episode
        sample = sample_at(sample_file(run.path, phase, place.episode), place.row) if is_finished else None
        if not sample:
            raise NotFound(f"Episode {place.episode} has no such sample. A rollback may have taken the episode back.")
        found = Found(place.episode, place.row, sample)
        return {
            **_of_phase(run, place),
            "found": found,
            "key": prompt_key(sample) if "score" in sample and "finish_reason" in sample else None,
            "tokens": tokens_of(run, phase, found, place.shade),
            "group": _group(run, phase, place.episode, sample.get("group_id")),
            "fields": list(flattened({name: sample.get(name) or {} for name in ("row", "extras")})),
        }

    def _run(self) -> Run:
        return self._folder.open(self._parameters.get("run", "."), self._parameters.get("task", ""))

    def _listed(self, name: str) -> Listed:
        try:
            run = self._folder.open(name, self._parameters.get("task", ""))
            with readable(run.path):
                return Listed(name, run, score=main_score(run.history))
        except Refusal as refusal:
            return Listed(name, problem=str(refusal))

    def _query(self, kind: type[Query]) -> Query:
        try:
            return kind(**{name: value for name, value in self._parameters.items() if value})
        except ValidationError as error:
            raise BadQuery("\n".join(f"{one['loc'][0]}: {one['msg']}." for one in error.errors())) from None

    def _pass_rates(self) -> tuple[Run, PromptQuery, PassRates]:
        run, query = self._run(), self._query(PromptQuery)
        query.phase = _phase(run, query.phase)
        pass_score = _pass_score(run) if query.pass_score is None else query.pass_score
        return run, query, PassRates(run, query.phase, pass_score, self._deadline)


def _phase(run: Run, asked: str) -> str:
    """Return the phase that an address names, which becomes part of a file's name."""
    if not asked:
        only_evaluates = run.last_episode and not sample_episodes(run.path, "train")
        return run.history.phases[0] if only_evaluates else "train"
    if asked != "train" and asked not in run.history.phases:
        raise NotFound(f"This run has no held-out set '{asked}'.")
    return asked


def _of_phase(run: Run, query: BaseModel) -> Context:
    return {"run": run, "query": query, "given": query.model_dump(exclude_defaults=True)}


def _pass_score(run: Run) -> float:
    return float(run.history.settings.get("algorithm", {}).get("pass_score", 1.0))


def _group(run: Run, phase: str, episode: int, group_id: Any) -> list[Found]:
    samples = samples_in(sample_file(run.path, phase, episode))
    return [Found(episode, row, sample) for row, sample in samples.items() if sample.get("group_id") == group_id]
