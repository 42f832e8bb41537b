"""`Reward` is the interface that a reward's process calls, and `RotaReward` implements it for Rota's own style."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Literal, NamedTuple

from conf.schema import Config
from stages.chat import as_turn
from stages.rewards.samples import Answer, Sample, TrainerState, answer_of

Runs = Literal["in_turn", "as_tasks", "in_threads"]  # one call at a time in the main thread, or many in flight


class RewardCall(NamedTuple):
    """`run` calls the user's code, and `answers` reads its result, once that is awaited if it must be."""

    run: Callable[[], Any | Awaitable[Any]]
    answers: Callable[[Any], list[Answer]]


class ColumnNeed(NamedTuple):
    """A `ColumnNeed` is a value that a reward takes from the first of `columns` that a row has."""

    what: str
    columns: tuple[str, ...]
    fix: str


class Reward:
    batched = False  # whether a call takes several samples
    runs: Runs = "in_turn"

    def call(self, samples: list[Sample], state: TrainerState) -> RewardCall:
        raise NotImplementedError

    def needs(self) -> list[ColumnNeed]:
        return []

    def load(self, config: Config) -> None:
        """Do the set-up that is too slow for the checks before launch."""

    def hint(self, samples: list[Sample], error: Exception) -> str:
        """Return a sentence to go with an error that the function raised."""
        return ""


class RotaReward(Reward):
    """`function(prompt, response, row)` gives a number. One with a parameter `messages` gets all turns."""

    def __init__(self, function: Callable[..., Any], args: dict[str, Any], sees_open_reasoning: bool = False) -> None:
        self._function, self._sees_open_reasoning = partial(function, **args), sees_open_reasoning
        self.runs = how_it_runs(function)
        parameters = inspect.signature(function).parameters
        self._takes_messages = takes_messages(parameters, args)
        self._needs_messages = self._takes_messages and parameters["messages"].default is inspect.Parameter.empty

    def __call__(self, prompt: Any, response: str, row: dict[str, Any], open_reasoning: str = "") -> Any:
        return self.call([Sample(prompt, response, row, open_reasoning)], TrainerState()).run()

    def call(self, samples: list[Sample], state: TrainerState) -> RewardCall:
        (sample,) = samples
        more: dict[str, Any] = {"open_reasoning": sample.open_reasoning} if self._sees_open_reasoning else {}
        if self._takes_messages and sample.messages is not None:
            more["messages"] = sample.messages
        elif self._needs_messages:
            more["messages"] = [as_turn(sample.response)]
        return RewardCall(partial(self._function, *sample[:3], **more), lambda result: [answer_of(result)])


def takes_messages(parameters: Iterable[str], args: dict[str, Any]) -> bool:
    return "messages" in list(parameters)[3:] and "messages" not in args


def how_it_runs(function: Any) -> Runs:
    """Judge by the outermost function alone, since a plain wrapper around an async one may start its own loop."""
    while isinstance(function, partial):
        function = function.func
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    return "as_tasks" if is_async else "in_turn"
