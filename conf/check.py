"""Checks of the settings alone. What depends on the workflow is checked by the planner."""

import math
from collections.abc import Iterable

from conf.errors import Refusal, suggest
from conf.schema import Config
from conf.schema.setting import walk

TRAINING_SETTINGS = ("optimizer", "lora", "gradient_checkpointing")


def check_ranges(config: Config) -> None:
    for key, value, rules in walk(config):
        if value is None:
            continue
        if rules.choices and value not in rules.choices:
            raise Refusal(f"{key} cannot be '{value}'. {suggest(str(value), map(str, rules.choices))}")
        if isinstance(value, float) and not math.isfinite(value):
            raise Refusal(f"{key} is {value}; it must be a finite number.")
        if rules.at_least is not None and value < rules.at_least:
            raise Refusal(f"{key} is {value}; it must be at least {rules.at_least}.")
        if rules.above is not None and value <= rules.above:
            raise Refusal(f"{key} is {value}; it must be above {rules.above}.")
        if rules.at_most is not None and value > rules.at_most:
            raise Refusal(f"{key} is {value}; it must be at most {rules.at_most}.")


def check_reach(config: Config, keys: Iterable[str]) -> None:
    """Refuses typed settings for training on a model that only receives a trainer's weights."""
    for key in keys:
        section, name, setting, *_ = *key.split("."), "", ""
        if section == "models" and name in config.workflow.sync and setting in TRAINING_SETTINGS:
            trainer = config.workflow.sync[name]
            raise Refusal(
                f"{key} would do nothing: in this workflow '{trainer}' is trained, and '{name}' takes its weights.\n"
                f"Set {key.replace(name, trainer, 1)}."
            )


def check_batch_sizes(config: Config) -> None:
    samples, group = config.runtime.sample_per_episode, config.workflow.samples_per_prompt
    if group > 1 and config.workflow.data != "prompts":
        raise Refusal(f"workflow.samples_per_prompt is {group}, but this workflow's responses come from its data.")
    if samples % group:
        raise Refusal(
            f"runtime.sample_per_episode ({samples}) counts samples, so it must be a multiple of "
            f"workflow.samples_per_prompt ({group}). Try {-(-samples // group) * group}."
        )
    step = config.runtime.train_global_batch_size or samples
    if samples % step:
        divisor = max(size for size in range(1, min(step, samples) + 1) if samples % size == 0)
        raise Refusal(
            f"runtime.train_global_batch_size ({step}) must divide runtime.sample_per_episode ({samples}). "
            f"Try {divisor}."
        )
