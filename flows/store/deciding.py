"""This module tells the settings that decide a run's result from those that only say where and how it is computed."""

import re
from typing import Any

from conf.schema import Config
from conf.schema.setting import members, values_of, walk

# Stored work outlasts a change of these, yet the run ends with another model or other scores.
DECIDES_THE_END = re.compile(
    r"(runtime|tasks\.[^.]+)\.(data_path|eval_\w+|num_episode|num_data_epochs|export_best|share)"
    r"|(tasks\.[^.]+\.)?(data\.(?!preview).+|rollout\.request_temperature)|algorithm\.pass_score|workflow\.export"
    r"|models\.[^.]+\.(revision|url|lora\.export)"
)
SOURCE = re.compile(r"(runtime|tasks\.[^.]+)\.(data_path|eval_data_path|eval_sets)")  # the settings that name data


def deciding_keys(config: Config) -> list[str]:
    return [key for key, _, rules in walk(config) if not rules.changeable or DECIDES_THE_END.fullmatch(key)]


def deciding_settings(config: Config) -> dict[str, Any]:
    """Return the settings that decide the result and differ from their defaults."""
    values, defaults = values_of(config), values_of(_with_defaults(config))
    return {key: values[key] for key in deciding_keys(config) if values[key] != defaults[key]}


def _with_defaults(section: Any) -> Any:
    """Return a new section of the same type, which has the same named entries, such as models and stages."""
    fresh = type(section)()
    for item in members(section):
        value = getattr(section, item.name)
        if "rules" in item.metadata:
            continue
        if isinstance(value, dict):
            setattr(fresh, item.name, {name: _with_defaults(entry) for name, entry in value.items()})
        else:
            setattr(fresh, item.name, _with_defaults(value))
    return fresh
