"""This module reads a run's training data and held-out sets, and holds them against its rewards."""

import logging
import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import fmean
from typing import Any, Generic, TypeVar

from conf.errors import Refusal
from conf.from_python import DATA_KEY, settings_that_match
from conf.given import typed_settings
from conf.keys import leaves
from conf.schema import Config, ModelConfig
from conf.schema.data import RowLengths
from conf.schema.lm_eval import PREFIX, benchmark_task
from conf.tasks import each_task, held_out_paths, naming_task, task_settings
from flows.launch.benchmarks import Benchmarks, check_benchmarks, load_benchmarks
from flows.launch.sandboxes import check_code_rows
from flows.launch.task_data import require_routes, shares_its_file
from flows.plan.compiler.benchmarks import LIKELIHOOD
from flows.plan.compiler.images import with_sight
from flows.plan.types import Plan
from stages.chat import Unrenderable
from stages.chat.loading import template_options
from stages.chat.template import TemplateOptions
from stages.data.dataset import Dataset, NoRows, load_dataset, refused_form
from stages.data.layouts import Example
from stages.data.messages import Content
from stages.data.mixture import Mixture
from stages.data.tokenizer import Tokenizer
from stages.engines.base import ModelSpec
from stages.images.references import without_images
from stages.model_files.folders import model_config
from stages.model_files.metadata import positions
from stages.models.heads import reads_classes
from stages.rewards.checks import check_columns, check_settings, least_tokens, may_be_too_long
from stages.rewards.reward import Sample

SET_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")  # it becomes a part of file names and metrics
PROMPTS_AT_ONCE = 256
MOST_SHAPES = 10_000
SOURCE = "the data in runtime."  # how a refusal names a set
log = logging.getLogger("rota")
Rows = TypeVar("Rows", bound=Dataset | Mixture)


@dataclass(frozen=True)
class DataSets(Generic[Rows]):
    training: Rows | None
    held_out: dict[str, Rows]  # by phase

    def by_setting(self) -> dict[str, Rows]:
        training = {"data_path": self.training} if self.training else {}
        return training | {setting_of(phase): rows for phase, rows in self.held_out.items()}

    @property
    def tokenizer(self) -> Tokenizer:
        tokenizer = next(iter(self.by_setting().values())).tokenizer
        assert tokenizer
        return tokenizer


@dataclass(frozen=True)
class RunData(DataSets[Dataset | Mixture]):
    tasks: dict[str, DataSets[Dataset]] = field(default_factory=dict)  # a run without tasks is the one task ""
    columns: tuple[str, ...] = ()  # see `Config.data_columns`
    benchmarks: Benchmarks = field(default_factory=dict)

    def fingerprints(self) -> dict[str, str]:
        of_rows = {setting: rows.fingerprint for setting, rows in self.by_setting().items()}
        return of_rows | {setting_of(phase): one.questions.fingerprint for phase, one in self.benchmarks.items()}

    def lengths(self) -> RowLengths:
        return lengths_of_all(list(map(lengths_of, self.tasks.values())))


def lengths_of(sets: DataSets[Dataset]) -> RowLengths:
    """Return the longest lengths of all the sets, with the means of the first."""
    measured = [rows.lengths for rows in sets.by_setting().values() if rows.lengths]
    first = measured[0]
    means = {name: getattr(first, name) for name in ("mean_prompt", "mean_response", "mean_image_tokens")}
    return replace(lengths_of_all(measured), **means)


def lengths_of_all(measured: list[RowLengths]) -> RowLengths:
    """Return the longest of the lengths, and the mean of their means."""

    def mean(values: list[float | None]) -> float | None:
        return fmean(filter(None, values)) if any(values) else None

    measured = measured or [RowLengths()]  # an evaluation may have only benchmarks
    longest = max(measured, key=lambda lengths: lengths.sample)
    prompt, response = max(one.prompt for one in measured), max(one.response for one in measured)
    means = mean([one.mean_prompt for one in measured]), mean([one.mean_response for one in measured])
    images = max(one.image_tokens for one in measured), fmean(one.mean_image_tokens for one in measured)
    image_bytes = sum(one.image_bytes for one in measured)
    return RowLengths(prompt, longest.sample, response, longest.longest_row, *means, *images, image_bytes)


def setting_of(phase: str) -> str:
    return "eval_data_path" if phase == "eval" else f"eval_sets.{phase.removeprefix('eval_')}"


def rating_sets(best: str, settings: set[str], benchmarks: Collection[str] = ()) -> set[str]:
    """Return those of the held-out data's `settings` that the metric of `workflow.best` is taken on.

    A metric with no set's name in it is taken on the sets named in `benchmarks` only if there are no others.
    """
    metric, names = best.removeprefix("-"), {setting.removeprefix("eval_sets.") for setting in settings}
    if named := [name for name in names if re.fullmatch(rf"eval_{re.escape(name)}_(?!mean$).+", metric)]:
        return {f"eval_sets.{max(named, key=len)}"}
    return settings & {"eval_data_path"} or settings - {f"eval_sets.{name}" for name in benchmarks} or settings


def evaluated_paths(config: Config, plan: Plan) -> dict[str, Any]:
    evaluates = plan.graphs["eval"] and (config.runtime.eval_episode_interval or not plan.trains)
    return held_out_paths(config) if evaluates else {}


def check_set_names(config: Config) -> None:
    for name in config.runtime.eval_sets:
        if not SET_NAME.fullmatch(name):
            raise Refusal(
                f"runtime.eval_sets names a set '{name}'. Use up to 64 letters, digits and underscores, "
                "with a letter first."
            )
        if owner := next((one for one in config.runtime.benchmarks if name.startswith(f"{one}_")), None):
            raise Refusal(f"The metrics of runtime.eval_sets.{name} would read as those of '{owner}'. Rename one.")
    for key, source in settings_that_match(config, DATA_KEY).items():
        is_a_benchmark = key.startswith("runtime.eval_sets.") and isinstance(source, str)
        if not is_a_benchmark and any(benchmark_task(one) is not None for _, one in leaves(source)):
            raise Refusal(
                f"{key} cannot hold a task of lm-eval. Give each its own set: +runtime.eval_sets.NAME={PREFIX}TASK"
            )


def read_run_data(config: Config, owner: ModelConfig, evaluated: dict[str, Any], trains: bool) -> RunData:
    """Read the rows with the tokenizer of `owner`. `evaluated` holds the held-out paths by phase.

    A task of lm-eval has no rows to read: `with_benchmarks` adds those.
    """
    evaluated = {phase: source for phase, source in evaluated.items() if benchmark_task(source) is None}
    if config.runtime.benchmarks and not (trains or evaluated or config.tasks):
        return RunData(None, {})
    if not config.tasks:
        sets = _read_sets(config, owner, evaluated, trains, tokenizer=None)
        return RunData(sets.training, dict(sets.held_out), {"": sets})
    for phase in [*evaluated, *(["train"] if trains or not config.runtime.eval_data_path else [])]:
        require_routes(config, phase)
    tasks, tokenizers = {}, {}
    for task, alone in task_settings(config).items():
        paths = {phase: path for phase, path in held_out_paths(alone).items() if phase in evaluated}
        optional = [phase for phase in paths if shares_its_file(config, task, phase)]
        options = template_options(alone.data)
        if repr(options) not in tokenizers:
            tokenizers[repr(options)] = Tokenizer(owner, options)
        with naming_task(config, task):
            tasks[task] = _read_sets(alone, owner, paths, trains, tokenizers[repr(options)], optional)
    training = {task: sets.training for task, sets in tasks.items() if sets.training}
    phases = dict.fromkeys(phase for sets in tasks.values() for phase in sets.held_out)
    held_out: dict[str, Dataset | Mixture] = {
        phase: Mixture({task: sets.held_out[phase] for task, sets in tasks.items() if phase in sets.held_out})
        for phase in phases
    }
    if empty := [phase for phase in evaluated if phase not in held_out]:
        raise Refusal(f"No task has a row in runtime.{setting_of(empty[0])}.")
    tasks = {task: sets for task, sets in tasks.items() if sets.by_setting()}
    return RunData(Mixture(training) if training else None, held_out, tasks)


def with_benchmarks(data: RunData, config: Config, plan: Plan) -> RunData:
    evaluated = evaluated_paths(config, plan)
    if not (evaluated and config.runtime.benchmarks):
        return data
    model = plan.models[str(plan.graphs["eval"][LIKELIHOOD].stage.model)].spec.settings
    benchmarks = load_benchmarks(config, model, evaluated)
    check_benchmarks(config, plan, benchmarks)
    return replace(data, benchmarks=benchmarks)


def _read_sets(
    config: Config,
    owner: ModelConfig,
    evaluated: dict[str, Any],
    trains: bool,
    tokenizer: Tokenizer | None,
    optional: Collection[str] = (),
) -> DataSets[Dataset]:
    """Read the sets of a run without tasks, or with a `tokenizer` of one task. An `optional` set may be empty."""
    held_out, is_a_task = {}, tokenizer is not None
    for phase, path in evaluated.items():
        with suppress(*[NoRows] if phase in optional else []):
            held_out[phase] = _load_held_out(config, phase, path, owner, tokenizer)
            tokenizer = held_out[phase].tokenizer
    if not trains:
        return DataSets(None, held_out or {"eval": load_dataset(config, owner, tokenizer=tokenizer)})
    if optional and not (held_out or config.runtime.data_path):
        raise Refusal("No held-out row matches its data.where.")
    if is_a_task and not config.runtime.data_path:  # which is only evaluated
        return DataSets(None, held_out)
    return DataSets(load_dataset(config, owner, tokenizer=tokenizer), held_out)


def load_run_data(config: Config, plan: Plan) -> RunData:
    """Read the rows, report on them, and hold them against the rewards."""
    evaluated = evaluated_paths(config, plan)
    data = read_run_data(config, tokenizer_owner(plan).settings, evaluated, plan.trains)
    settings, typed = each_task(config), typed_settings(config)
    columns: list[str] = []
    for name, placed in plan.models.items():
        check_settings(name, placed.spec.settings, typed)
    require_sight(replace(config, row_lengths=data.lengths()), [placed.spec for placed in plan.models.values()])
    for task, sets in data.tasks.items():
        named, datasets = f"The task '{task}': " if task else "", sets.by_setting().values()
        for note in dict.fromkeys(note for rows in datasets for note in rows.notes):
            log.warning("%s%s", named, note)
        for phase in held_out_paths(settings[task]):
            if phase in sets.held_out:
                _say_what_is_held_out(settings[task], task, phase, sets)
        with naming_task(config, task):
            _check_reward_templates(plan, task, [form for rows in datasets for form in rows.forms])
            columns += check_rewards(settings[task], plan, sets.by_setting(), task)
    return with_benchmarks(replace(data, columns=tuple(dict.fromkeys(columns))), config, plan)


def require_sight(config: Config, specs: Iterable[ModelSpec]) -> None:
    """Refuse a model that cannot take the data's images, before its tokenizer meets one."""
    if config.row_lengths and config.row_lengths.image_tokens:
        for spec in specs:
            if spec.settings.path and not spec.is_callable:
                with_sight(spec, config, model_config(spec.settings))


def episodes_for(config: Config, rows: int, first_position: int) -> int:
    """Return the episode where `runtime.num_data_epochs` ends. A fork's first prompt is at `first_position`."""
    runtime = config.runtime
    assert runtime.num_data_epochs
    prompts = runtime.sample_per_episode // config.workflow.samples_per_prompt
    left = round(runtime.num_data_epochs * rows) - first_position
    return max((runtime.fork_episode or 0) + max(math.ceil(left / prompts), 0), 1)


def tokenizer_owner(plan: Plan) -> ModelSpec:
    """Return the first model that is handed token ids. A frozen reward model gets text, so it comes last."""
    specs = [placed.spec for placed in plan.models.values() if placed.slots]
    if not specs:
        raise Refusal("The workflow has no model with a tokenizer, so its data cannot be read.")
    return min(specs, key=lambda spec: not spec.gets_tokens)


def _load_held_out(config: Config, phase: str, path: Any, owner: ModelConfig, tokenizer: Tokenizer | None) -> Dataset:
    as_the_only_set = replace(config, runtime=replace(config.runtime, eval_data_path=path))
    try:
        return load_dataset(as_the_only_set, owner, held_out=True, tokenizer=tokenizer)
    except Refusal as refusal:
        raise type(refusal)(str(refusal).replace("runtime.eval_data_path", f"runtime.{setting_of(phase)}")) from refusal


def _say_what_is_held_out(config: Config, task: str, phase: str, sets: DataSets[Dataset]) -> None:
    path, held_out, data = held_out_paths(config)[phase], sets.held_out[phase], sets.training
    owner = f"for the task '{task}'" if task else f"from runtime.{setting_of(phase)}"
    notice = f"The held-out data is {path} ({len(held_out):,} rows), {owner}."
    lacks = sorted(set(data.examples([0])[0].row) - set(held_out.examples([0])[0].row)) if data else []
    if data and data.fingerprint == held_out.fingerprint:
        log.warning("%s It holds the same rows as the training data.", notice)
    elif lacks:
        log.warning("%s It lacks the column %r, which the training data has.", notice, lacks[0])
    else:
        log.info("%s", notice)


def _check_reward_templates(plan: Plan, task: str, forms: list[Content]) -> None:
    dialogues = [form for form in forms if not isinstance(form, str)]
    used = {stage.model for stage in plan.stages if stage.runs_on(task)}
    placements = [placed for name, placed in plan.models.items() if name in used]
    for spec in (placed.spec for placed in placements if placed.slots and reads_classes(placed.spec)):
        if dialogues and (cause := Tokenizer(spec.settings, TemplateOptions()).apply(refused_form, dialogues)):
            raise Refusal(f"models.{spec.name} ('{spec.settings.path}') cannot read a prompt of the data: {cause}.")


def check_rewards(config: Config, plan: Plan, datasets: dict[str, Dataset], task: str = "") -> tuple[str, ...]:
    """Hold each reward against the sets that it scores, and return the columns that any of their rows has."""
    scored: dict[str, dict[str, list[dict[str, Any]]]] = {}  # by the reward and the set
    columns: dict[str, None] = {}
    for setting, data in datasets.items():
        graph = plan.graphs["train" if setting == "data_path" else "eval"]
        stages = [node.stage for node in graph.values() if node.stage.runs_on(task)]
        models = dict.fromkeys(str(stage.model) for stage in stages if stage.role == "reward")
        has_environment = config.rollout.environment and any("rollout_environment" in one.writes for one in stages)
        given = {"environments": True} if has_environment else {}  # TRL's name for them
        rows = _one_row_of_each_shape(data) if models else []
        columns |= dict.fromkeys(column for row in rows for column in row)
        for name in models:
            scored.setdefault(name, {})[f"{SOURCE}{setting}"] = [row | given for row in rows]
            _require_room(plan.models[name].spec, setting, data)
            check_code_rows(config, plan.models[name].spec, f"{SOURCE}{setting}", each_example(data))
    for name, sets in scored.items():
        training = f"{SOURCE}data_path" if f"{SOURCE}data_path" in sets else None
        check_columns(name, plan.models[name].spec.settings, sets, training)
    return tuple(columns)


def each_example(data: Dataset) -> Iterator[Example]:
    """Yield the examples one by one, since a data set may not fit in memory."""
    return (data.examples([index])[0] for index in range(len(data)))


def _one_row_of_each_shape(data: Dataset) -> list[dict[str, Any]]:
    rows: dict[Any, dict[str, Any]] = {}
    for example in each_example(data):
        rows.setdefault(_shape(example.row, depth=3 if len(rows) < MOST_SHAPES else 1), example.row)
    return list(rows.values())


def _shape(value: Any, depth: int) -> Any:
    """Return the value's keys, and which of them hold None."""
    if isinstance(value, dict) and depth:
        return tuple((name, _shape(item, depth - 1)) for name, item in value.items())
    return value is None


def _require_room(spec: ModelSpec, setting: str, data: Dataset) -> None:
    """Refuse a prompt that a reward model cannot read, since the missing reward would count against the policy."""
    if spec.is_callable or spec.gets_tokens:
        return
    judge, most = spec.settings.judge, positions(model_config(spec.settings))
    samples = (Sample(example.prompt, "", example.row) for example in each_example(data))
    doubtful = (sample for sample in samples if may_be_too_long(sample, judge, most))
    tokenizer = None
    while some := list(islice(doubtful, PROMPTS_AT_ONCE)):
        tokenizer = tokenizer or Tokenizer(spec.settings, TemplateOptions())
        try:
            lengths = tokenizer.apply(least_tokens, some, judge)
        except Unrenderable as error:
            model = f"models.{spec.name} ('{spec.settings.path}')"
            raise Refusal(f"{model} cannot read a prompt of runtime.{setting}: {error}.") from None
        for sample, tokens in zip(some, lengths, strict=True):
            if tokens > most:
                text = sample.prompt if isinstance(sample.prompt, str) else sample.prompt[-1]["content"]
                raise Refusal(
                    f"models.{spec.name} ('{spec.settings.path}') has {most:.0f} positions, and a prompt of "
                    f"runtime.{setting}{' with the rubric' if judge.rubric else ''} takes {tokens} before any "
                    f"response: {without_images(text)[:80]!r}.\nName a model with more positions, or leave such rows "
                    "out: data.max_prompt_tokens does that for the training data."
                )
