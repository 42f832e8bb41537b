"""Finds the stage that a name in the settings stands for."""

import importlib
from functools import cache

from conf.errors import Refusal, suggest
from stages import supervised
from stages.stage import Stage
from stages.user_code import import_object

OP_MODULES = ("generate", "converse", "infer", "reward", "advantage", "update", "preference", "distill")


@cache
def built_in_ops() -> dict[str, Stage]:
    modules = [importlib.import_module(f"stages.ops.{name}") for name in OP_MODULES] + [supervised]
    return {name: value for module in modules for name, value in vars(module).items() if isinstance(value, Stage)}


def find_op(name: str) -> Stage:
    if ":" not in name:
        if name not in built_in_ops():
            raise Refusal(f"There is no op '{name}'. {suggest(name, built_in_ops())} Your own is `file.py:function`.")
        return built_in_ops()[name]
    found = import_object(name)
    if not isinstance(found, Stage):
        raise Refusal(f"'{name}' is not a stage. Decorate it with @stages.stage(reads=..., writes=...).")
    return found
