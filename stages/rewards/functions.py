"""From a model's settings to the function that scores one sample."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from conf.errors import Refusal, suggest
from conf.schema import ModelConfig
from stages.ops import import_object

BUILT_IN = {
    "math": "stages.rewards.maths:math_reward",
    "format": "stages.rewards.text:format_reward",
    "length": "stages.rewards.text:length_reward",
}


def load_reward(settings: ModelConfig) -> Callable[..., Any]:
    """Gives `reward(prompt, response, row)`, or raises `Refusal`."""
    if settings.url:
        from stages.rewards.service import Service

        return partial(Service(settings.url, settings.call), **settings.call.args)
    name = settings.function or ""
    if ":" not in name and name not in BUILT_IN:
        raise Refusal(
            f"There is no built-in reward '{name}'. {suggest(name, BUILT_IN)} Your own is `file.py:function`."
        )
    function = import_object(BUILT_IN.get(name, name))
    try:
        inspect.signature(function).bind("prompt", "response", "row", **settings.call.args)
    except (TypeError, ValueError) as error:
        raise Refusal(
            f"The reward '{name}' cannot be called as function(prompt, response, row, **call.args): {error}."
        ) from None
    reward = partial(function, **settings.call.args)
    if name in ("format", "length"):  # these need nothing of a row, so their arguments can be tried now
        try:
            reward("", "", {})
        except Exception as error:
            raise Refusal(f"The reward '{name}' cannot work with call.args={settings.call.args}: {error}.") from None
    return reward
