"""This module imports what the `rollout` settings name, and refuses what does not suit them."""

import importlib
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.keys import is_url
from conf.schema.rollout import RolloutConfig
from stages.user_code import import_object

Function = Callable[..., Any]
OPENENV = "stages.rollout.user.openenv"


@dataclass(frozen=True)
class Loaded:
    tools: list[Function]
    environments: dict[str, Function]  # by the value of the rows' column `environment`, or the only one under ""
    agent: Function | None


def load(settings: RolloutConfig) -> Loaded:
    tools = [tool for reference in settings.tools for tool in _imported("tools", reference)]
    for tool in tools:
        if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
            raise Refusal(f"rollout.tools has a {type(tool).__name__}. A tool is a function, with a Google docstring.")
    environments = _environments(settings) if settings.environment else {}
    (agent,) = _imported("agent", settings.agent) if settings.agent else [None]
    for make in environments.values():
        _require_call(make, "rollout.environment", "with rollout.environment_args", **settings.environment_args)
    if agent:
        _require_call(agent, "rollout.agent", "as agent(row, base_url, api_key)", {}, "", "")
    if settings.mcp_servers:
        try:
            importlib.import_module("stages.rollout.user.mcp_tools")  # here, so that no child has to
        except ImportError as error:
            raise Refusal(f"rollout.mcp_servers needs `pip install 'mcp>=2'`: {error}.") from None
    return Loaded(tools, environments, agent)


def require_servers(settings: RolloutConfig) -> None:
    """Refuse an OpenEnv server that does not answer. Only the launch may, since later that is an outage."""
    if is_url(settings.environment):
        _openenv().require_server(settings)


def own_packages(settings: RolloutConfig) -> set[str]:
    """Return the packages that the settings name, which are the user's code wherever they are installed."""
    references = filter(None, (*settings.tools, settings.environment, settings.agent))
    places = [reference.rpartition(":")[0] for reference in references if not is_url(reference)]
    return {f"rota_user_{Path(place).stem}" if place.endswith(".py") else place.partition(".")[0] for place in places}


def style_of(environment: Any, setting: str) -> str:
    if not callable(getattr(environment, "reset", None)):
        raise Refusal(f"rollout.environment gave a {type(environment).__name__}, which has no `reset`.")
    has_step = callable(getattr(environment, "step", None))
    if setting == "gym" and not has_step:
        raise Refusal(f"rollout.environment_style is gym, but a {type(environment).__name__} has no `step`.")
    if _is_served(environment):
        return "gym" if has_step else "trl"
    if setting != "auto":
        return setting
    return "gym" if has_step and "seed" in inspect.signature(environment.reset).parameters else "trl"


def methods_of(environment: Any) -> list[Function]:
    """Return an environment's tools, in TRL's order."""
    if _is_served(environment):
        return list(environment.tools())
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    own = ("reset", "get_reward")
    return [getattr(environment, name) for name in names if not name.startswith("_") and name not in own]


def schema_of(tool: Function) -> dict[str, Any]:
    if tool.__module__ == OPENENV:
        return dict(vars(tool)["schema"])
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # transformers would import it, for seconds
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it says that torch is missing
    from transformers.utils import get_json_schema

    try:
        return dict(get_json_schema(tool))
    except Exception as error:
        raise Refusal(
            f"The tool '{tool.__name__}' cannot be described to the model: {error}\n"
            "As in TRL, it needs type hints, and a docstring with each parameter under `Args:`."
        ) from None


def require_distinct(names: list[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise Refusal(f"Two tools of the rollout are named '{twice[0]}', so a call could mean either.")


def _openenv() -> Any:
    return importlib.import_module(OPENENV)  # only for a URL, so that no other rollout's process loads its clients


def _is_served(environment: Any) -> bool:
    return bool(type(environment).__module__ == OPENENV)


def _environments(settings: RolloutConfig) -> dict[str, Function]:
    reference = str(settings.environment)
    if is_url(reference):
        if not reference.startswith(("http://", "https://")):
            raise Refusal(f"rollout.environment is {reference}. An OpenEnv server's URL begins with http or https.")
        return {"": partial(_openenv().environment_at, reference, settings.timeout_s)}
    (found,) = _imported("environment", reference)
    if not isinstance(found, dict):
        return {"": found}
    if not (found and all(isinstance(name, str) and name for name in found)):
        raise Refusal("rollout.environment is a dict, so it must map one or more names to environments.")
    return found


def _imported(setting: str, reference: str) -> list[Any]:
    if ":" not in reference:
        raise Refusal(f"rollout.{setting} has '{reference}'. Write `file.py:name` or `module:name`.")
    try:
        found = import_object(reference)
    except Refusal as refusal:
        raise Refusal(f"rollout.{setting}: {refusal}") from None
    return list(found) if setting == "tools" and isinstance(found, list | tuple) else [found]


def _require_call(function: Any, setting: str, how: str, /, *arguments: Any, **keywords: Any) -> None:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        raise Refusal(f"{setting} cannot be called {how}: {error}.") from None
