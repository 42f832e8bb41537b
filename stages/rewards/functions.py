"""From a model's settings to the function that scores one sample."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from conf.errors import Refusal, suggest
from conf.schema import ModelConfig
from stages.ops.registry import import_object

BUILT_IN = {
    "math": "stages.rewards.maths:math_reward",
    "format": "stages.rewards.text:format_reward",
    "length": "stages.rewards.text:length_reward",
}
CALL = "function(prompt, response, row, **call.args)"
# Names from the rewards of verl, TRL, OpenRLHF and slime, by the places in Rota's call where they would be misread.
BATCHES = (
    "prompts",
    "completions",
    "completion_ids",
    "queries",
    "responses",
    "labels",
    "data_sources",
    "solution_strs",
)
MISREAD = {
    "prompt": (*BATCHES, "response", "row", "data_source", "ground_truth", "solution_str", "completion", "args"),
    "response": (*BATCHES, "prompt", "row", "data_source", "ground_truth", "label", "extra_info"),
    "row": (*BATCHES, "prompt", "response", "data_source", "ground_truth", "label", "answer", "solution"),
}


def load_reward(settings: ModelConfig) -> Callable[..., Any]:
    """Gives `reward(prompt, response, row, open_reasoning="")`, or raises `Refusal`."""
    if settings.url:
        from stages.rewards.service import Service

        return partial(_with_three, partial(Service(settings.url, settings.call), **settings.call.args))
    name = settings.function or ""
    if ":" not in name and name not in BUILT_IN:
        raise Refusal(
            f"There is no built-in reward '{name}'. {suggest(name, BUILT_IN)} Your own is `file.py:function`."
        )
    function = import_object(BUILT_IN.get(name, name))
    try:
        signature = inspect.signature(function)
        given = signature.bind("prompt", "response", "row", **settings.call.args).arguments
    except (TypeError, ValueError) as error:
        raise Refusal(f"The reward '{name}' cannot be called as {CALL}: {error}.") from None
    named = [one for one in given if signature.parameters[one].kind is not inspect.Parameter.VAR_POSITIONAL]
    for own, parameter in zip(MISREAD, named, strict=False):
        if parameter in MISREAD[own]:
            raise Refusal(
                f"The reward '{name}' is called as {CALL}, so its parameter '{parameter}' would get the {own}.\n"
                "Wrap it in a function with those three parameters."
            )
    reward = partial(function, **settings.call.args)
    if name in ("format", "length"):  # these need nothing of a row, so their arguments can be tried now
        try:
            reward("", "", {})
        except Exception as error:
            raise Refusal(f"The reward '{name}' cannot work with call.args={settings.call.args}: {error}.") from None
    return reward if name in ("math", "format") else partial(_with_three, reward)


def _with_three(reward: Callable[..., Any], prompt: Any, response: str, row: Any, open_reasoning: str = "") -> Any:
    return reward(prompt, response, row)
