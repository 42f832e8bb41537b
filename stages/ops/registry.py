"""The registry finds the op that a name in the settings stands for. No other code looks at an op's name."""

import importlib
from functools import cache

from conf.errors import Refusal, suggest
from stages.stage import Stage
from stages.user_code import import_object

OP_MODULES = ("generate", "converse", "infer", "reward", "sums", "advantage", "update", "preference", "distill")


@cache
def built_in_ops() -> dict[str, Stage]:
    modules = map(importlib.import_module, [*(f"stages.ops.{name}" for name in OP_MODULES), "stages.supervised"])
    return {name: value for module in modules for name, value in vars(module).items() if isinstance(value, Stage)}


def built_in(name: str) -> Stage:
    """Return the built-in op `name`, for a stage of your own to call and to pass as `like`."""
    if name not in built_in_ops():
        raise Refusal(f"There is no op '{name}'. {suggest(name, built_in_ops())} Your own is `file.py:function`.")
    return built_in_ops()[name]


def find_op(name: str) -> Stage:
    if ":" not in name:
        return built_in(name)
    found = import_object(name)
    if not isinstance(found, Stage):
        raise Refusal(f"'{name}' is not a stage. Decorate it with @stages.stage(reads=..., writes=...).")
    return found
