"""A `StyledReward` fills a function's parameters from the settings, the samples and the data's columns."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType
from typing import Any

from conf.errors import Refusal, suggest
from conf.schema import Config
from conf.schema.reward import CallConfig
from stages.rewards.reward import ColumnNeed, Reward, Sample, has_column, how_it_runs, look_up

VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class StyledReward(Reward):
    system = ""
    _tokenizer: Any = None  # the policy's, in the styles that decode token ids

    def __init__(self, function: Callable[..., Any], signature: inspect.Signature, call: CallConfig) -> None:
        self.function, self.signature, self.settings = function, signature, call
        self.runs = how_it_runs(function)
        self.named = named_parameters(signature)
        self.takes_any = any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values())
        for setting, names in (("args", call.args), ("columns", call.columns)):
            if unknown := next((name for name in names if not self.takes(name)), None):
                hint = suggest(unknown, self.named)
                raise Refusal(f"has no parameter '{unknown}', which call.{setting} gives it. {hint}")

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.named

    def unfilled(self, given: Iterable[str]) -> list[str]:
        """Return the parameters with no default that neither `given` nor `call.args` fills."""
        filled = {*given, *self.settings.args}
        return [name for name, one in self.named.items() if one.default is one.empty and name not in filled]

    def require_filled(self, given: Iterable[str]) -> None:
        if unfilled := self.unfilled([*given, *self.settings.columns]):
            name = unfilled[0]
            raise Refusal(f"is in {self.system}'s style, and nothing fills its parameter '{name}'.\n{_fix(name)}")

    def need(self, parameter: str, *columns: str) -> ColumnNeed:
        """Return what `parameter` needs of the data. `call.columns` replaces the usual `columns`."""
        if parameter in self.settings.columns:
            columns = (self.settings.columns[parameter],)
        return ColumnNeed(f"its parameter '{parameter}'", columns or (parameter,), _fix(parameter))

    def bound(self, keywords: dict[str, Any], *positional: Any) -> Callable[[], Any]:
        """Bind the function's arguments. `call.args` wins over `keywords`, as verl's `reward_kwargs` does."""
        taken = {name: value for name, value in keywords.items() if self.takes(name)}
        return partial(self.function, *positional, **(taken | self.settings.args))


def named_parameters(signature: inspect.Signature) -> dict[str, inspect.Parameter]:
    return {name: one for name, one in signature.parameters.items() if one.kind not in VARIADIC}


def code_of(function: Any) -> CodeType | None:
    """Return the code behind a partial, a decorator or an object with `__call__`."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def policy_tokenizer(config: Config) -> Any:
    """Return the tokenizer of the samples' ids, or None if no model of the workflow has one."""
    from stages.model_files.folders import load_tokenizer

    owner = config.models.get(config.tokenizer_model)
    return load_tokenizer(owner) if owner and owner.path and not owner.is_callable else None


def value_of(sample: Sample, columns: Iterable[str], default: Any = None) -> Any:
    return next((look_up(sample.row, column) for column in columns if has_column(sample.row, column)), default)


def one_each(result: Any, count: int) -> list[Any]:
    """Return a batch function's result as a list, be it a tensor, an array or a generator."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | dict):
        raise ValueError(f"the function gave {result!r:.200}, where a list of {count} rewards should be")
    values = list(values)
    if len(values) != count:
        raise ValueError(f"the function gave {len(values)} rewards for {count} samples")
    return [value[0] if isinstance(value, list) and len(value) == 1 else value for value in values]


def _fix(parameter: str) -> str:
    return f"Name its column with call.columns.{parameter}=COLUMN, or give it one value with call.args.{parameter}."
