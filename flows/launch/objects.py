"""What `launch` takes beside a `Config`: a dict of settings, and data and rewards as Python objects."""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from conf.errors import Refusal
from conf.experiment_data import HELD_OUT, leave_the_experiments_data
from conf.from_python import as_setting, is_like_a_path, store_rows, with_converted_objects
from conf.given import typed_settings
from conf.load import Settings, load_config
from conf.paths import anchor_paths
from conf.schema import Config, ModelConfig
from conf.schema.reward import JudgeConfig
from stages.ops.registry import find_op


def config_for(settings: Config | Settings, data: Any, eval_data: Any, reward: Any) -> Config:
    """The caller's own `Config` stays as it is."""
    # Objects become files before the deep copy, which a data set or a function's state may not survive.
    config = (
        deepcopy(with_converted_objects(settings, as_setting))
        if isinstance(settings, Config)
        else load_config(settings)
    )
    runtime = config.runtime
    if data is not None:
        runtime.data_path = _as_source("runtime.data_path", data)
    if isinstance(eval_data, Mapping):
        runtime.eval_data_path = None
        runtime.eval_sets = {name: _as_source(f"runtime.eval_sets.{name}", rows) for name, rows in eval_data.items()}
    elif eval_data is not None:
        runtime.eval_data_path = _as_source("runtime.eval_data_path", eval_data)
    if eval_data is not None:
        config.typed |= {HELD_OUT}
    if reward is not None:
        _set_rewards(config, reward)
    if any(given is not None for given in (data, eval_data, reward)):
        anchor_paths(config)
    leave_the_experiments_data(config)
    return config


def _as_source(key: str, data: Any) -> Any:
    """Here a list of texts is a list of prompts, unless each is like a path."""
    is_texts = isinstance(data, list | tuple) and all(isinstance(row, str) for row in data)
    if is_texts and not (data and all(map(is_like_a_path, data))):
        return store_rows(key, data)
    return as_setting(key, data)


def _set_rewards(config: Config, reward: Any) -> None:
    """Several are summed, with the weights that `algorithm.rewards` has for their names, or else 1."""
    is_several = isinstance(reward, list | tuple | Mapping)
    functions = dict(reward) if isinstance(reward, Mapping) else _by_name(reward) if is_several else {"reward": reward}
    if not functions:
        raise Refusal("`reward` is empty. Give a function, or a list or a dict of them.")
    stages = [stage for part in (config.workflow.stages, config.workflow.eval) for stage in part.values()]
    for name, function in functions.items():
        if not (callable(function) or isinstance(function, str)) or hasattr(function, "save_pretrained"):
            raise Refusal(f"A reward cannot be a {type(function).__name__}. For a model, set models.reward.path.")
        model = config.models.setdefault(name, ModelConfig())
        if any(stage.model == name and find_op(stage.op).role != "reward" for stage in stages):
            raise Refusal(f"A reward cannot be named '{name}', which is another model of the workflow.")
        if model.is_callable:  # what it replaces takes its arguments with it
            model.call.args = {}
        model.judge = JudgeConfig()
        model.function, model.path, model.url = as_setting(f"models.{name}.function", function), None, None
    if is_several:
        written = {
            name: weight for name, weight in config.algorithm.rewards.items() if name not in config.implied_rewards
        }
        config.algorithm.rewards = dict.fromkeys(functions, 1.0) | written
        if _has_typed_a_reward(config):
            config.algorithm.rewards.setdefault("reward", 1.0)
        elif "reward" not in config.algorithm.rewards and "reward" in config.models:
            config.models["reward"] = ModelConfig()  # an experiment's, which these replace
        for key, source in config.workflow.links.items():
            if source == "algorithm.rewards":
                _, part, stage, _ = key.split(".")
                getattr(config.workflow, part)[stage].sum_of = dict(config.algorithm.rewards)


def _has_typed_a_reward(config: Config) -> bool:
    typed, model = typed_settings(config), config.models.get("reward")
    return any(f"models.reward.{name}" in typed and getattr(model, name) for name in ("path", "function", "url"))


def _by_name(functions: Any) -> dict[str, Any]:
    """As TRL names them. A lambda, or a second of one name, gets a number."""
    named: dict[str, Any] = {}
    for number, function in enumerate(functions, 1):
        inner = getattr(function, "func", function)
        name = function.rpartition(":")[2] if isinstance(function, str) else getattr(inner, "__name__", "")
        is_usable = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) and name not in named
        named[name if is_usable else f"reward_{number}"] = function
    return named
