"""This module lists the signs. Each is a pure function from a `History` to its readings."""

import logging
import re
from dataclasses import replace
from functools import cache

from flows.health import policy_signs, reward_signs, trainer_signs
from flows.health.history import History
from flows.health.reading import Reading, Sign

SIGNS: tuple[Sign, ...] = (
    policy_signs.repetition,
    policy_signs.responses_alike,
    policy_signs.kl_runaway,
    policy_signs.entropy,
    policy_signs.length_limit,
    policy_signs.length_collapse,
    policy_signs.tool_calls,
    reward_signs.held_out_falls,
    reward_signs.reward_falls,
    reward_signs.reward_part_takes_over,
    reward_signs.tied_groups,
    trainer_signs.sampler_drift,
    trainer_signs.critic_useless,
    trainer_signs.supervised_losses,
)
OF_THE_TRAINERS = (trainer_signs.sampler_drift, trainer_signs.critic_useless)
TASK_SETTING = re.compile(r"\b(?:algorithm\.(?=rewards)|(?=(?:sampling|rollout)\.[a-z]))")


def readings_of(history: History) -> list[Reading]:
    """Return the readings of the whole run, and then those of each task, whose trouble the others' mean may hide."""
    has_a_schedule = any(isinstance(task.share, list) for task in history.config.tasks.values())
    readings = _read(history, OF_THE_TRAINERS if has_a_schedule else SIGNS)  # a mean moves with the shares
    for task, own in history.by_task().items():
        readings += [_of_task(reading, task, own) for reading in _read(own, SIGNS)]
    return readings


def _of_task(reading: Reading, task: str, history: History) -> Reading:
    """Name the task in the reading. Its few prompts in an episode are noisier, so a sign must hold for longer."""
    patience = history.episodes_for_a_sign(reading.patience) if reading.phase == "train" else reading.patience
    advice = TASK_SETTING.sub(f"tasks.{task}.", reading.advice)
    return replace(reading, task=task, patience=patience, evidence=f"Task '{task}': {reading.evidence}", advice=advice)


def _read(history: History, signs: tuple[Sign, ...]) -> list[Reading]:
    readings: list[Reading] = []
    for sign in signs:
        try:
            readings += sign(history)
        except Exception as error:  # a user's stage may log anything under a sign's metric, and training must go on
            _warn_once(f"The sign '{sign.__name__}' cannot be read: {type(error).__name__}: {error}")
    return [reading for reading in readings if reading.sign not in history.config.health.ignore]


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("rota").warning("%s", message)
