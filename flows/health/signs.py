"""This module lists the signs. Each is a pure function from a `History` to its readings."""

import logging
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


def readings_of(history: History) -> list[Reading]:
    readings: list[Reading] = []
    for sign in SIGNS:
        try:
            readings += sign(history)
        except Exception as error:  # a user's stage may log anything under a sign's metric, and training must go on
            _warn_once(f"The sign '{sign.__name__}' cannot be read: {type(error).__name__}: {error}")
    return [reading for reading in readings if reading.sign not in history.config.health.ignore]


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("rota").warning("%s", message)
