"""This module reads a run's training data and held-out sets, and holds them against its rewards."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from conf.errors import Refusal
from conf.given import typed_settings
from conf.schema import Config, ModelConfig
from conf.schema.data import RowLengths
from flows.plan.types import Plan
from stages.chat.template import TemplateOptions
from stages.data.dataset import Dataset, load_dataset, refused_form
from stages.data.layouts import Example
from stages.data.messages import Content
from stages.data.tokenizer import Tokenizer
from stages.engines.base import ModelSpec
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


@dataclass(frozen=True)
class RunData:
    training: Dataset | None
    held_out: dict[str, Dataset]  # by phase
    columns: tuple[str, ...] = ()  # see `Config.data_columns`

    def by_setting(self) -> dict[str, Dataset]:
        training = {"data_path": self.training} if self.training else {}
        return training | {setting_of(phase): rows for phase, rows in self.held_out.items()}

    def fingerprints(self) -> dict[str, str]:
        return {setting: rows.fingerprint for setting, rows in self.by_setting().items()}

    def lengths(self) -> RowLengths:
        """Return the longest lengths of all the sets, with the means of the first."""
        measured = [rows.lengths for rows in self.by_setting().values() if rows.lengths]
        longest = max(measured, key=lambda lengths: lengths.sample)
        prompt, response = max(one.prompt for one in measured), max(one.response for one in measured)
        return RowLengths(
            prompt, longest.sample, response, longest.longest_row, measured[0].mean_prompt, measured[0].mean_response
        )


def held_out_paths(config: Config) -> dict[str, Any]:
    """Return the paths by phase: `eval` for `runtime.eval_data_path`, and `eval_NAME` for `runtime.eval_sets`."""
    runtime = config.runtime
    paths = {"eval": runtime.eval_data_path} | {f"eval_{name}": path for name, path in runtime.eval_sets.items()}
    return {phase: path for phase, path in paths.items() if path}


def setting_of(phase: str) -> str:
    return "eval_data_path" if phase == "eval" else f"eval_sets.{phase.removeprefix('eval_')}"


def rating_sets(best: str, settings: set[str]) -> set[str]:
    """Return those of the held-out data's `settings` that the metric of `workflow.best` is taken on."""
    metric, names = best.removeprefix("-"), {setting.removeprefix("eval_sets.") for setting in settings}
    if named := [name for name in names if re.fullmatch(rf"eval_{re.escape(name)}_(?!mean$).+", metric)]:
        return {f"eval_sets.{max(named, key=len)}"}
    return settings & {"eval_data_path"} or settings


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


def read_run_data(config: Config, owner: ModelConfig, evaluated: dict[str, Any], trains: bool) -> RunData:
    """Read the rows with the tokenizer of `owner`. `evaluated` holds the held-out paths by phase."""
    tokenizer, held_out = None, {}
    for phase, path in evaluated.items():
        held_out[phase] = _load_held_out(config, phase, path, owner, tokenizer)
        tokenizer = held_out[phase].tokenizer
    if trains:
        return RunData(load_dataset(config, owner, tokenizer=tokenizer), held_out)
    return RunData(None, held_out or {"eval": load_dataset(config, owner)})


def load_run_data(config: Config, plan: Plan) -> RunData:
    """Read the rows, report on them, and hold them against the rewards."""
    evaluated = evaluated_paths(config, plan)
    data = read_run_data(config, tokenizer_owner(plan).settings, evaluated, plan.trains)
    datasets = data.by_setting().values()
    for note in dict.fromkeys(note for rows in datasets for note in rows.notes):
        log.warning("%s", note)
    for phase in evaluated:
        _say_what_is_held_out(config, phase, data.held_out[phase], data.training)
    _check_reward_templates(plan, [form for rows in datasets for form in rows.forms])
    return replace(data, columns=check_rewards(config, plan, data.by_setting()))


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
        raise Refusal(str(refusal).replace("runtime.eval_data_path", f"runtime.{setting_of(phase)}")) from refusal


def _say_what_is_held_out(config: Config, phase: str, held_out: Dataset, data: Dataset | None) -> None:
    path = held_out_paths(config)[phase]
    notice = f"The held-out data is {path} ({len(held_out):,} rows), from runtime.{setting_of(phase)}."
    lacks = sorted(set(data.examples([0])[0].row) - set(held_out.examples([0])[0].row)) if data else []
    if data and data.fingerprint == held_out.fingerprint:
        log.warning("%s It holds the same rows as the training data.", notice)
    elif lacks:
        log.warning("%s It lacks the column %r, which the training data has.", notice, lacks[0])
    else:
        log.info("%s", notice)


def _check_reward_templates(plan: Plan, forms: list[Content]) -> None:
    dialogues = [form for form in forms if not isinstance(form, str)]
    for spec in (placed.spec for placed in plan.models.values() if placed.slots and reads_classes(placed.spec)):
        if dialogues and (cause := Tokenizer(spec.settings, TemplateOptions()).apply(refused_form, dialogues)):
            raise Refusal(f"models.{spec.name} ('{spec.settings.path}') cannot read a prompt of the data: {cause}.")


def check_rewards(config: Config, plan: Plan, datasets: dict[str, Dataset]) -> tuple[str, ...]:
    """Hold each reward against the sets that it scores, and return the columns that any of their rows has."""
    typed = typed_settings(config)
    for name, placed in plan.models.items():
        check_settings(name, placed.spec.settings, typed)
    scored: dict[str, dict[str, list[dict[str, Any]]]] = {}  # by the reward and the set
    columns: dict[str, None] = {}
    for setting, data in datasets.items():
        graph = plan.graphs["train" if setting == "data_path" else "eval"]
        models = dict.fromkeys(str(node.stage.model) for node in graph.values() if node.stage.role == "reward")
        has_environment = any("rollout_environment" in node.stage.writes for node in graph.values())
        given = {"environments": True} if has_environment else {}  # TRL's name for them
        rows = _one_row_of_each_shape(data) if models else []
        columns |= dict.fromkeys(column for row in rows for column in row)
        for name in models:
            scored.setdefault(name, {})[f"{SOURCE}{setting}"] = [row | given for row in rows]
            _require_room(plan.models[name].spec, setting, data)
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
        for sample, tokens in zip(some, tokenizer.apply(least_tokens, some, judge), strict=True):
            if tokens > most:
                text = sample.prompt if isinstance(sample.prompt, str) else sample.prompt[-1]["content"]
                raise Refusal(
                    f"models.{spec.name} ('{spec.settings.path}') has {most:.0f} positions, and a prompt of "
                    f"runtime.{setting}{' with the rubric' if judge.rubric else ''} takes {tokens} before any "
                    f"response: {text[:80]!r}.\nName a model with more positions, or leave such rows out: "
                    "data.max_prompt_tokens does that for the training data."
                )
