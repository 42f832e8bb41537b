"""This module tells what a user has set from what Rota's defaults and shipped files say."""

import copy
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from conf.catalog import CONF_DIR
from conf.keys import flattened, kind_of, look_up, with_settings
from conf.loading.interpolations import REFERENCE
from conf.loading.overrides import Override
from conf.schema import Config, ModelConfig
from conf.schema.setting import values_of
from conf.schema.task import TaskConfig


@cache
def shipped_settings(file: Path) -> Any:
    """Return a shipped file of settings as it is written, with no `${...}` resolved. The result is shared."""
    return OmegaConf.to_container(OmegaConf.load(file))


def default_values(config: Config) -> dict[str, Any]:
    models, tasks = {name: ModelConfig() for name in config.models}, {name: TaskConfig() for name in config.tasks}
    return values_of(Config(models=models, tasks=tasks))


def own_settings(config: Config) -> list[str]:
    """Return the keys whose values are neither the defaults nor what the shipped workflow and experiment say."""
    defaults, values, layers = default_values(config), values_of(config), _shipped_layers(config)

    def is_shipped(key: str, value: Any) -> bool:
        given = [look_up(layer, key) for layer in layers]
        followed = [values.get(text[2:-1]) for text in given if isinstance(text, str) and text.startswith("${")]
        return value == defaults[key] or value in given + followed

    return [key for key, value in values.items() if key in defaults and not is_shipped(key, value)]


def given_settings(config: Config) -> set[str]:
    """Return the keys that the user typed, whatever their values, and those that have a value of the user's own."""
    return {*config.typed, *own_settings(config)}


def typed_settings(config: Config) -> list[str]:
    """Return the keys that the user typed, whatever their values, and those that a program assigned after loading."""
    values = values_of(config)
    assigned = {key for key in own_settings(config) if (key, values[key]) not in config.as_loaded.items()}
    return [key for key in values if key in config.typed or key in assigned]


def with_given_temperature(config: Config) -> Config:
    """Turn `rollout.request_temperature` off if a program has set the temperature or the agent since loading."""
    is_given = config.sampling.temperature_was_assigned or "sampling.temperature" in typed_settings(config)
    return with_settings(config, {"rollout.request_temperature": False} if config.has_agent and is_given else {})


def note_given(config: Config, overrides: Sequence[Override], composed: dict[str, Any] | None = None) -> None:
    """Record in `config` which settings the user gave. `composed` is what the files say."""
    written = _written(config, overrides, composed)
    if config.plan.search:
        _keep_from_the_search(config, written)
    config.sampling.temperature_was_assigned = "sampling.temperature" in dict(written)
    if config.has_agent and config.sampling.temperature_was_assigned:
        config.rollout.request_temperature = False  # which is stored, so that it also holds after a resume
    config.as_loaded = copy.deepcopy(values_of(config))
    given = [one for one in overrides if not one.removes]
    typed = [key for one in given for key, _ in flattened({one.key: one.value})]
    # An entry of a dict, such as algorithm.rewards.form, makes that whole setting typed.
    config.typed = frozenset(key for key in config.as_loaded if any(f"{one}.".startswith(f"{key}.") for one in typed))


def _written(config: Config, overrides: Iterable[Override], composed: dict[str, Any] | None) -> list[tuple[str, Any]]:
    """Return each key and value that was typed or stands in the user's files, also where the value is the default."""
    layers = _shipped_layers(config)
    in_files = [pair for pair in flattened(composed or {}) if all(look_up(one, pair[0]) != pair[1] for one in layers)]
    return in_files + [pair for override in overrides for pair in flattened({override.key: override.value})]


def _keep_from_the_search(config: Config, given: list[tuple[str, Any]]) -> None:
    """Add the `given` settings to `plan.keep`, with those that they follow by `${...}`."""
    followed = [key for _, value in given for dots, key in REFERENCE.findall(str(value)) if not dots]
    keys = [key for key in (*(key for key, _ in given), *followed) if kind_of(key) == "setting"]
    config.plan.keep = sorted({*config.plan.keep, *(key for key in keys if key.startswith(("models.", "runtime.")))})


def _shipped_layers(config: Config) -> list[Any]:
    files = [CONF_DIR / "config.yaml"]
    for group, name in (("workflow", config.workflow.name), ("experiment", config.runtime.exp_name)):
        files += [file for file in (CONF_DIR / group).glob("*.yaml") if file.stem == name]
    for file in files:  # the list grows by the files that each builds on
        bases = shipped_settings(file).get("defaults", ())
        files += [file.with_stem(name) for name in bases if isinstance(name, str) and name != "_self_"]
    return list(map(shipped_settings, files))
