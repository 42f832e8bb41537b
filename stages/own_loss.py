"""`algorithm.loss` may name a user's function. This module checks what that asks for and what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from conf.errors import Refusal, suggest
from conf.schema import AlgorithmConfig, Config
from stages.epochs import OWN_METRIC
from stages.user_code import import_object

if TYPE_CHECKING:
    from torch import Tensor

BUILT_IN = ("default", "cispo")
LOSS_SETTINGS = ("algorithm.loss", "algorithm.loss_args")


class OwnLoss:
    """`OwnLoss` calls the user's function, filling each parameter by name from `algorithm.loss_args` or the inputs."""

    def __init__(self, algorithm: AlgorithmConfig) -> None:
        self._name, self._args = f"algorithm.loss ({algorithm.loss})", algorithm.loss_args
        self._function = import_object(algorithm.loss)
        try:
            parameters = inspect.signature(self._function).parameters.values()
        except (TypeError, ValueError):
            raise Refusal(f"{self._name} is not a Python function.") from None
        if inspect.isclass(self._function) or inspect.iscoroutinefunction(self._function):
            raise Refusal(f"{self._name} must be a plain function, or an object that can be called like one.")
        if by_position := [item.name for item in parameters if item.kind is item.POSITIONAL_ONLY]:
            raise Refusal(f"{self._name} gets its inputs by name, so '{by_position[0]}' cannot be positional-only.")
        self._takes_any = any(item.kind is item.VAR_KEYWORD for item in parameters)
        named = [item for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)]
        self._parameters = [item.name for item in named]
        self._required = [item.name for item in named if item.default is item.empty]

    def asks_for(self, name: str) -> bool:
        return name in self._parameters

    def check(self, inputs: Collection[str]) -> None:
        for name in self._args:
            if name in inputs:
                raise Refusal(f"algorithm.loss_args.{name} has the name of an input of the loss. Choose another.")
            if not (self._takes_any or self.asks_for(name)):
                free = [parameter for parameter in self._parameters if parameter not in inputs]
                raise Refusal(f"algorithm.loss_args.{name} is no parameter of {self._name}. {suggest(name, free)}")
        for name in self._required:
            if name not in inputs and name not in self._args:
                hint = " The reference runs only where algorithm.kl_coef is above 0." if name == "ref_logprobs" else ""
                raise Refusal(
                    f"{self._name} asks for '{name}', which is no input here and not in algorithm.loss_args.{hint}\n"
                    f"The inputs are {', '.join(sorted(inputs))}."
                )

    def __call__(self, inputs: dict[str, Tensor], like: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss terms in the shape of `like`, and the sums of what the function wants logged."""
        import torch

        self.check(inputs)
        given = {name: values for name, values in inputs.items() if self._takes_any or self.asks_for(name)}
        result = self._function(**given, **self._args)
        terms, logged = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(terms, torch.Tensor) or terms.shape != like.shape or not isinstance(logged, Mapping):
            raise Refusal(
                f"{self._name} must return a tensor in the shape of its inputs, {tuple(like.shape)}, or that and a "
                f"dict of metrics. It gave {_describe(result)}. Leave out any mean or sum: Rota takes that itself."
            )
        if like.requires_grad and not terms.requires_grad:
            raise Refusal(f"What {self._name} returns has no gradient: it must depend on the model's outputs.")
        sums = {}
        for name, value in logged.items():
            values = torch.as_tensor(value).detach().float()
            if values.shape not in ((), like.shape):
                raise Refusal(f"The metric '{name}' of {self._name} must be a number, or in the shape of the inputs.")
            sums[f"{OWN_METRIC}{name}"] = values.expand(like.shape).sum()
        return terms, sums


def own_loss(algorithm: AlgorithmConfig) -> OwnLoss | None:
    return None if algorithm.loss in BUILT_IN else OwnLoss(algorithm)


def check_loss(config: Config, inputs: list[set[str]]) -> None:
    """Refuse an `algorithm.loss` that does not suit the `inputs` which each update of the workflow hands it."""
    algorithm = config.algorithm
    if algorithm.loss not in BUILT_IN and ":" not in algorithm.loss:
        raise Refusal(
            f"algorithm.loss cannot be '{algorithm.loss}'. {suggest(algorithm.loss, BUILT_IN)} "
            "Your own is `file.py:function` or `module:function`."
        )
    if algorithm.loss == "cispo" and not any("ratio" in offered for offered in inputs):
        raise Refusal(f"algorithm.loss=cispo is a policy gradient, and the workflow '{config.workflow.name}' has none.")
    if loss := own_loss(algorithm):
        for offered in inputs:
            loss.check(offered)
    elif algorithm.loss_args:
        raise Refusal(f"algorithm.loss_args is for a loss of your own, but algorithm.loss is '{algorithm.loss}'.")


def _describe(result: Any) -> str:
    if isinstance(result, tuple):
        return f"({', '.join(map(_describe, result))})"
    shape = f" of shape {tuple(result.shape)}" if hasattr(result, "shape") else ""
    return f"a {type(result).__name__}{shape}"
