"""This module builds a model's `Reward` from its settings. A function's parameters tell whose style it is in."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from conf.errors import Refusal, suggest
from conf.schema import ModelConfig
from conf.schema.reward import CallConfig
from stages.processes.failures import shortened
from stages.rewards.reward import Reward, RotaReward, takes_messages
from stages.rewards.styles.base import StyledReward, named_parameters
from stages.rewards.styles.openrlhf import OpenRlhfReward
from stages.rewards.styles.trl import TrlReward
from stages.rewards.styles.verl import VerlBatchReward, VerlReward, response_parameter
from stages.user_code import import_object

BUILT_IN = {
    "code": "stages.rewards.code.reward:CodeReward",
    "math": "stages.rewards.maths:math_reward",
    "format": "stages.rewards.text:format_reward",
    "length": "stages.rewards.text:length_reward",
}
STYLES: dict[str, type[StyledReward]] = {
    "trl": TrlReward,
    "verl": VerlReward,
    "verl_batch": VerlBatchReward,
    "openrlhf": OpenRlhfReward,
}
# A parameter that tells a style. The first that a function has decides.
TELLING = {
    "completions": "trl",
    "completion_ids": "trl",
    "solution_str": "verl",
    "solution_strs": "verl_batch",
    "queries": "openrlhf",
    "prompts": "trl",
    **dict.fromkeys(("environments", "trainer_state", "log_metric", "log_extra"), "trl"),
}
CALL = "function(prompt, response, row, **call.args)"
OTHER_CALLS = (
    "Rota also calls TRL's function(completions, ...), verl's function(solution_str, ground_truth, ...) and "
    "OpenRLHF's function(queries, prompts, labels). Where a decorator hides the parameters, set call.style."
)
# Names from the rewards of verl, TRL, OpenRLHF and slime, by the places in Rota's call where they would be misread.
BATCHES = (
    *("prompts", "completions", "completion_ids", "environments"),  # TRL
    *("queries", "responses", "labels"),  # OpenRLHF
    *("data_sources", "solution_strs"),  # verl
)
MISREAD = {
    "prompt": (*BATCHES, "response", "row", "data_source", "ground_truth", "solution_str", "completion", "args"),
    "response": (*BATCHES, "prompt", "row", "data_source", "ground_truth", "label", "extra_info"),
    "row": (*BATCHES, "prompt", "response", "data_source", "ground_truth", "label", "answer", "solution"),
}


def load_reward(settings: ModelConfig) -> Reward:
    """Return the reward. Refuse a function that cannot be imported or called, or a service that is set wrongly."""
    if settings.url:
        from stages.rewards.service import JudgeService, Service

        return JudgeService(settings) if settings.judge.rubric else Service(settings)
    name = settings.function or ""
    if ":" not in name and name not in BUILT_IN:
        hint = suggest(name, BUILT_IN)
        raise Refusal(f"There is no built-in reward '{name}'. {hint} Your own is `file.py:function`.")
    try:
        function = import_object(BUILT_IN.get(name, name))
    except Refusal as refusal:
        raise Refusal(shortened(str(refusal))) from None
    try:
        return _built_in(name, function, settings.call) if name in BUILT_IN else _reward_of(function, settings.call)
    except Refusal as refusal:
        raise Refusal(shortened(f"The reward '{name}' {refusal}")) from None


def _built_in(name: str, function: Callable[..., Any], call: CallConfig) -> Reward:
    if call.style not in ("auto", "rota"):
        raise Refusal(f"is built in, so call.style cannot be '{call.style}'.")
    if name == "code":
        made: Reward = function(call)
        return made
    _require_rota_style(inspect.signature(function), call)
    reward = RotaReward(function, call.args, sees_open_reasoning=name in ("math", "format"))
    reward.takes_images = False
    if name in ("format", "length"):  # these need nothing of a row, so their arguments can be tried now
        try:
            reward("", "", {})
        except Exception as error:
            raise Refusal(f"cannot work with call.args={call.args}: {error}.") from None
    return reward


def _reward_of(function: Any, call: CallConfig) -> Reward:
    signature = _signature(function)
    if _is_a_factory(function, signature, call):
        function = _made_by(function, signature, call)
        signature, call = _signature(function), replace(call, args={})
    style = _style_of(signature, call) if call.style == "auto" else call.style
    if style in STYLES:
        return STYLES[style](function, signature, call)
    _require_rota_style(signature, call)
    return RotaReward(function, call.args)


def _signature(function: Any) -> inspect.Signature:
    """Return the signature. A wrapper that names its own parameters is called by them, whatever it wraps."""
    with suppress(TypeError, ValueError):
        own = inspect.signature(function, follow_wrapped=False)
        if named_parameters(own) and not any(one.kind is one.VAR_POSITIONAL for one in own.parameters.values()):
            return own
    try:
        return inspect.signature(function)
    except (TypeError, ValueError) as error:
        raise Refusal(f"cannot be called as {CALL}: {error}.") from None


def _style_of(signature: inspect.Signature, call: CallConfig) -> str | None:
    """Detect the style. Rota's own comes first, so that its functions may name further parameters as they like."""
    if not _why_not_rota_style(signature, call):
        return "rota"
    names = list(named_parameters(signature))
    style = next((style for name, style in TELLING.items() if name in names), None)
    if style:
        return "openrlhf" if names[1:3] == ["prompts", "labels"] and "completions" not in names else style
    return "verl" if response_parameter(names) else None


def _why_not_rota_style(signature: inspect.Signature, call: CallConfig) -> str | None:
    try:
        turns = {"messages": None} if takes_messages(signature.parameters, call.args) else {}
        given = signature.bind("prompt", "response", "row", **turns, **call.args).arguments
    except TypeError as error:
        return f"cannot be called as {CALL}: {error}."
    named = [one for one in given if signature.parameters[one].kind is not inspect.Parameter.VAR_POSITIONAL]
    for own, parameter in zip(MISREAD, named, strict=False):
        if parameter in MISREAD[own] and call.style != "rota":
            return f"is called as {CALL}, so its parameter '{parameter}' would get the {own}."
    return None


def _require_rota_style(signature: inspect.Signature, call: CallConfig) -> None:
    if reason := _why_not_rota_style(signature, call):
        raise Refusal(f"{reason}\nIts parameters are ({', '.join(signature.parameters)}). {OTHER_CALLS}")
    if call.columns:
        raise Refusal("gets the whole row, so call.columns would do nothing.")


def _is_a_factory(function: Any, signature: inspect.Signature, call: CallConfig) -> bool:
    """Return whether `function` makes the reward: it is a class, returns a callable, or takes no sample."""
    returns = str(signature.return_annotation).partition("[")[0]
    if inspect.isclass(function) or returns.removesuffix("'>").endswith("Callable"):
        return True
    named = named_parameters(signature)
    is_open = len(named) < len(signature.parameters) and not named  # only *args or **kwargs
    needs_more = any(one.default is one.empty and name not in call.args for name, one in named.items())
    return not (is_open or needs_more or _style_of(signature, CallConfig(args=call.args)))


def _made_by(factory: Callable[..., Any], signature: inspect.Signature, call: CallConfig) -> Any:
    try:
        signature.bind(**call.args)
    except TypeError as error:
        raise Refusal(f"makes a reward function from call.args, which do not suit it: {error}.") from None
    try:
        made = factory(**call.args)
    except Exception as error:
        raise Refusal(f"failed to make a reward function from call.args: {type(error).__name__}: {error}") from error
    if not callable(made):
        raise Refusal(f"has no parameter for a sample, and makes no function either. It is called as {CALL}.")
    return made
