"""Before launch, this module refuses a reward that the data cannot fill, or whose model cannot read a prompt."""

from itertools import islice
from typing import Any

from conf.errors import Refusal
from conf.given import typed_settings
from conf.schema import Config
from flows.plan.types import Plan
from stages.chat.template import TemplateOptions
from stages.data.dataset import Dataset
from stages.data.tokenizer import Tokenizer
from stages.engines.base import ModelSpec
from stages.model_files.folders import model_config
from stages.model_files.metadata import positions
from stages.rewards.columns import check_columns, check_settings
from stages.rewards.room import least_tokens, may_be_too_long
from stages.rewards.samples import Sample

PROMPTS_AT_ONCE = 256
MOST_SHAPES = 10_000


def check_rewards(config: Config, plan: Plan, datasets: dict[str, Dataset]) -> tuple[str, ...]:
    """Hold each reward against the sets that it scores, which are by their keys under `runtime`.

    Return the columns that any of those rows has.
    """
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
            scored.setdefault(name, {})[_source(setting)] = [row | given for row in rows]
            _require_room(plan.models[name].spec, setting, data)
    for name, sets in scored.items():
        training = _source("data_path") if _source("data_path") in sets else None
        check_columns(name, plan.models[name].spec.settings, sets, training)
    return tuple(columns)


def _source(setting: str) -> str:
    return f"the data in runtime.{setting}"


def _one_row_of_each_shape(data: Dataset) -> list[dict[str, Any]]:
    rows: dict[Any, dict[str, Any]] = {}
    for index in range(len(data)):
        row = data.examples([index])[0].row
        rows.setdefault(_shape(row, depth=3 if len(rows) < MOST_SHAPES else 1), row)
    return list(rows.values())


def _shape(value: Any, depth: int) -> Any:
    """Return the value's keys, and which of them hold None."""
    if isinstance(value, dict) and depth:
        return tuple((name, _shape(item, depth - 1)) for name, item in value.items())
    return value is None


def _require_room(spec: ModelSpec, setting: str, data: Dataset) -> None:
    """A reward that is missing counts against the policy, which cannot help the length of its prompt."""
    if spec.is_callable or spec.gets_tokens:
        return
    judge, most = spec.settings.judge, positions(model_config(spec.settings))
    examples = (data.examples([index])[0] for index in range(len(data)))
    samples = (Sample(example.prompt, "", example.row) for example in examples)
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
