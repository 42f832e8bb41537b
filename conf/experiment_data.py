"""What a shipped experiment says of its own data, which does not hold for data that the user names."""

import json
import os
from typing import Any

from omegaconf import Container, OmegaConf

from conf.schema import Config

TRAINING, HELD_OUT = "runtime.data_path", "runtime.eval_data_path"
ROW_LIMITS, HELD_OUT_LIMIT = ("data.max_prompt_tokens", "data.max_tokens"), "data.eval_limit"
KEYS = (TRAINING, HELD_OUT, *ROW_LIMITS, HELD_OUT_LIMIT)
# Hydra does not say which file a value came from. A marked one that survives composition is the experiment's.
MARK = "shipped with Rota: "


def marked(experiment: Container) -> Container:
    tree: Any = OmegaConf.to_container(experiment)
    for section, name in (key.split(".") for key in KEYS):
        if name in tree.get(section, {}):
            tree[section][name] = MARK + json.dumps(tree[section][name])
    return OmegaConf.create(dict(tree))


def remove_marks(tree: dict[Any, Any]) -> dict[str, Any]:
    """Restore the marked values in composed settings, and return them by key."""
    shipped = {}
    for key in KEYS:
        section, name = key.split(".")
        value = tree[section].get(name) if isinstance(tree.get(section), dict) else None
        if isinstance(value, str) and value.startswith(MARK):
            tree[section][name] = shipped[key] = json.loads(value.removeprefix(MARK))
    return shipped


def leave_the_experiments_data(config: Config) -> None:
    """Unset the experiment's held-out rows and its limits on rows, where the user has named other data."""
    runtime = config.runtime
    shipped = {key: value for key, value in config.of_the_experiment.items() if key not in config.typed}
    follows = shipped.get(HELD_OUT) == f"${{{TRAINING}}}" and runtime.eval_data_path == config.as_loaded.get(TRAINING)
    shipped = {key: value for key, value in shipped.items() if _value(config, key) == value}
    own_training = runtime.data_path != config.of_the_experiment.get(TRAINING) and is_the_users(runtime.data_path)
    own_held_out = bool(runtime.eval_sets) or not (HELD_OUT in shipped or follows)

    unset: list[str] = []
    if own_training or (own_held_out and not config.workflow.stages):
        unset += ROW_LIMITS
    if own_training or own_held_out:
        unset.append(HELD_OUT_LIMIT)
    if own_training:
        unset.append(HELD_OUT)
    for section, name in (key.split(".") for key in unset if key in shipped):
        setattr(getattr(config, section), name, None)
    if own_training and follows:
        runtime.eval_data_path = runtime.data_path if _may_have_splits(runtime.data_path) else None


def is_the_users(source: Any) -> bool:
    return bool(source) and not str(source).startswith("builtin:")


def _may_have_splits(source: Any) -> bool:
    """A folder or a hub data set may. A file or a glob would give the training rows again."""
    return isinstance(source, str) and (os.path.isdir(source) or not (os.path.isabs(source) or "@" in source))


def _value(config: Config, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)
