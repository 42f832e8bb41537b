"""This module checks a run's `tasks`, and says what holds for each: its settings, its rewards and its share."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from conf.errors import Refusal, suggest
from conf.keys import with_settings
from conf.schema import Config
from conf.schema.data import wanted_cells
from conf.schema.rollout import PROMPT_OF_THE_ENVIRONMENT
from conf.schema.task import TaskConfig
from conf.schema.workflow import StageConfig

TASK_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")  # it becomes a part of metrics
MOST_TASKS = 256
LARGEST_SHARE = 10**9


def metric_prefix(task: str) -> str:
    """Return what the metrics of `task` begin with. The task "" is the whole run."""
    return f"task_{task}_" if task else ""


def task_settings(config: Config) -> dict[str, Config]:
    """Return for each task the settings of a run that has only that task. A run without tasks gives none."""
    return {name: _alone(config, task) for name, task in config.tasks.items()}


def each_task(config: Config) -> dict[str, Config]:
    """Return `task_settings`, with a run that has no tasks as the one task ""."""
    return task_settings(config) or {"": config}


def _alone(config: Config, task: TaskConfig) -> Config:
    alone, weights = config.with_sections_of(task), reward_weights(config, task)
    values: dict[str, Any] = {f"{key}.sum_of": weights for key in reward_stages(config)}
    values |= {f"{key}.when": weights for key in reward_stages(config) if _follows_the_rewards(config, f"{key}.when")}
    values["algorithm.rewards"] = weights
    if config.data.where and task.data.where:  # a row must match both
        of_the_run, own = wanted_cells(config.data.where), wanted_cells(task.data.where)
        both = {column: texts & of_the_run.get(column, texts) for column, texts in (of_the_run | own).items()}
        values["data.where"] = {column: sorted(texts) for column, texts in both.items()}
    else:
        values["data.where"] = task.data.where or config.data.where
    if not is_routed(task):
        values["runtime.data_path"] = task.data_path or (alone.rollout.own_data if config.workflow.stages else None)
        values["data.mix"] = task.data.mix or []
    if task.eval_data_path or not task.data.where:
        values["runtime.eval_data_path"] = task.eval_data_path
    values["runtime.eval_sets"] = config.runtime.sets_of_rows if task.data.where else {}
    if task.sampling.temperature is not None and task.rollout.request_temperature is None:
        values["rollout.request_temperature"] = False
    return with_settings(alone, values)


def is_routed(task: TaskConfig) -> bool:
    """Return whether the task takes its rows from `runtime.data_path`, which it shares with others."""
    return bool(task.data.where and not task.data_path)


def training_paths(config: Config) -> Any:
    """Return `runtime.data_path`, or with tasks the list of all their sources."""
    return _sources([one.runtime.data_path for one in task_settings(config).values()]) or config.runtime.data_path


def held_out_paths(config: Config) -> dict[str, Any]:
    """Return the paths by phase: `eval` for `eval_data_path`, and `eval_NAME` for `runtime.eval_sets`."""
    runtime, main = config.runtime, config.runtime.eval_data_path
    if config.tasks:
        main = _sources([one.runtime.eval_data_path for one in task_settings(config).values()])
    paths = {"eval": main} | {f"eval_{name}": path for name, path in runtime.eval_sets.items()}
    return {phase: path for phase, path in paths.items() if path}


def _sources(paths: list[Any]) -> list[Any]:
    listed = (path if isinstance(path, list) else [path] for path in paths if path)
    return list(dict.fromkeys(str(source) for sources in listed for source in sources))


def reward_stages(config: Config) -> dict[str, StageConfig]:
    """Return by key the stages that sum `algorithm.rewards`. A task's own rewards take its place in them."""
    workflow, found = config.workflow, {}
    has_rewards = any(task.rewards for task in config.tasks.values())
    for part, stages in (("stages", workflow.stages), ("eval", workflow.eval)):
        for name, stage in stages.items():
            key = f"workflow.{part}.{name}"
            is_on = stage.when or (has_rewards and _follows_the_rewards(config, f"{key}.when"))
            if is_on and _follows_the_rewards(config, f"{key}.sum_of"):
                found[key] = stage
    return found


def _follows_the_rewards(config: Config, key: str) -> bool:
    return config.workflow.links.get(key) == "algorithm.rewards"


def reward_weights(config: Config, task: TaskConfig) -> dict[str, float]:
    """Return the task's own rewards, or else the run's. An environment's or an agent's reward is not among them."""
    if weights := task.rewards or config.algorithm.rewards:
        return dict(weights)
    models = {str(stage.model): config.models.get(str(stage.model)) for stage in reward_stages(config).values()}
    return {name: 1.0 for name, model in models.items() if model and (model.path or model.is_callable)}


def shares_at(config: Config, episode: int, sizes: Mapping[str, int]) -> dict[str, float]:
    """Return each task's share of the episode's prompts. `sizes` has the rows of the tasks that have any."""
    weights = {name: _weight(config.tasks[name].share, episode, size) for name, size in sizes.items()}
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


def _weight(share: Any, episode: int, size: int) -> float:
    if isinstance(share, list):
        episodes, weights = zip(*share, strict=True)
        return float(np.interp(episode, episodes, weights))
    return size if share is None else share


@contextmanager
def naming_task(config: Config, task: str) -> Iterator[None]:
    """Put the task's name before a refusal. The task "" is a run without tasks."""
    try:
        yield
    except Refusal as refusal:
        if not task:
            raise
        message = str(refusal)
        for setting in ("data_path", "eval_data_path"):
            if getattr(config.tasks[task], setting):
                message = message.replace(f"runtime.{setting}", f"tasks.{task}.{setting}")
        raise Refusal(f"The task '{task}': {message}") from refusal


def check_tasks(config: Config) -> None:
    """Refuse a task that lacks its rows, its reward or a usable share. No file is read."""
    if len(config.tasks) > MOST_TASKS:
        raise Refusal(f"There are {len(config.tasks)} tasks, and the limit is {MOST_TASKS}.")
    for name, task in config.tasks.items():
        if not TASK_NAME.fullmatch(name):
            raise Refusal(
                f"The task '{name}' needs a name of up to 64 letters, digits and underscores, a letter first."
            )
        _check_share(f"tasks.{name}.share", task.share)
    for name, alone in task_settings(config).items():
        _check_rows(name, config.tasks[name], alone)
        _check_rewards(name, config.tasks[name], alone)
    if config.tasks and config.workflow.stages:
        _check_shares_together(config)
    if config.tasks and config.runtime.eval_sets:
        _check_named_sets(config)


def _check_share(key: str, share: Any) -> None:
    def is_a_weight(value: Any) -> bool:
        return type(value) in (int, float) and 0 <= value <= LARGEST_SHARE

    def is_a_point(point: Any) -> bool:
        return isinstance(point, list) and len(point) == 2 and type(point[0]) is int and is_a_weight(point[1])

    if share is None or is_a_weight(share):
        return
    if not (isinstance(share, list) and share and all(map(is_a_point, share))):
        raise Refusal(
            f"{key} is {share!r:.100}. Give a number from 0 to {LARGEST_SHARE:,}, or a schedule of episodes and "
            "weights, such as [[1,0.2],[100,0.8]]."
        )
    if any(earlier >= later for (earlier, _), (later, _) in pairwise(share)):
        raise Refusal(f"The episodes in {key} must rise from each point to the next.")


def _check_rows(name: str, task: TaskConfig, alone: Config) -> None:
    runtime = alone.runtime
    is_only_evaluated = task.share == 0 or not alone.workflow.stages
    if runtime.data_path or (is_only_evaluated and (runtime.eval_data_path or runtime.eval_sets)):
        return
    if is_routed(task):
        raise Refusal(f"The task '{name}' has no rows: tasks.{name}.data.where picks from runtime.data_path. Set that.")
    hint = f" To only evaluate it, set tasks.{name}.share=0." if runtime.eval_data_path else ""
    raise Refusal(
        f"The task '{name}' has no rows. Set tasks.{name}.data_path, or pick its rows of runtime.data_path with "
        f"tasks.{name}.data.where.COLUMN=VALUE.{hint}"
    )


def _check_rewards(name: str, task: TaskConfig, alone: Config) -> None:
    for model in task.rewards:
        if model not in alone.models:
            raise Refusal(f"tasks.{name}.rewards names '{model}', which is no model. {suggest(model, alone.models)}")
    if not reward_stages(alone):
        if task.rewards:
            raise Refusal(
                f"tasks.{name}.rewards would do nothing: no stage of the workflow '{alone.workflow.name}' has "
                "`sum_of: ${algorithm.rewards}`."
            )
    elif not (any(alone.algorithm.rewards.values()) or alone.rollout.gives_rewards):
        raise Refusal(
            f"The task '{name}' has no reward. Give an entry of `models` a weight: tasks.{name}.rewards.MODEL=1."
        )


def _check_shares_together(config: Config) -> None:
    shares = {name: task.share for name, task in config.tasks.items()}
    lacking = [name for name, share in shares.items() if share is None]
    if given := [name for name, share in shares.items() if share]:
        if lacking:
            raise Refusal(f"tasks.{given[0]}.share is set, so each task needs one. Set tasks.{lacking[0]}.share.")
        if config.runtime.num_data_epochs:
            raise Refusal(
                f"runtime.num_data_epochs cannot say when a run with tasks.{given[0]}.share ends, since each task "
                "passes over its rows at its own pace. Set runtime.num_episode."
            )
    for name, alone in task_settings(config).items():
        if name in lacking and alone.runtime.data_path == PROMPT_OF_THE_ENVIRONMENT and len(lacking) > 1:
            raise Refusal(f"The task '{name}' has no rows that could give its share. Set `share` for each task.")
    turns = {1, *(episode for share in shares.values() if isinstance(share, list) for episode, _ in share)}
    for episode in sorted(turns):
        if not math.fsum(_weight(share, episode, 1) for share in shares.values()):
            raise Refusal(f"Every task's share is 0 in episode {episode}, so there would be nothing to train on.")


def _check_named_sets(config: Config) -> None:
    first = next(iter(config.runtime.sets_of_rows), None)
    if first and not any(task.data.where for task in config.tasks.values()):
        raise Refusal(
            f"The rows of runtime.eval_sets.{first} belong to no task, so no reward would score them. Route them by "
            "tasks.NAME.data.where, or make the set a task with an eval_data_path and share=0."
        )
    if clashing := [name for name in config.runtime.eval_sets if name.startswith("task_")]:
        raise Refusal(f"The metrics of runtime.eval_sets.{clashing[0]} would read as a task's. Give it another name.")


def add_up_task_limits(config: Config, limits_responses: bool) -> None:
    """Give each task that limits its prompts and its responses the sum as `data.max_tokens`, as a run has it."""
    for task in config.tasks.values():
        alone, new = config.with_sections_of(task), task.sampling.max_new_tokens
        is_own = task.data.max_prompt_tokens or new
        if is_own and alone.data.max_prompt_tokens and not task.data.max_tokens and (new or limits_responses):
            task.data.max_tokens = alone.data.max_prompt_tokens + alone.sampling.max_new_tokens
