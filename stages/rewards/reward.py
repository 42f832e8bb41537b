"""A `Reward` is asked about each `Sample`, and gives an `Answer`. `RotaReward` calls a function in Rota's own style."""

import hashlib
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from conf.schema import Config
from stages.batch import Batch
from stages.chat import Message, Prompt, as_turn
from stages.images.for_users import with_lazy_images
from stages.images.messages import as_text_alone, with_given_images
from stages.images.references import without_images
from stages.images.store import ImageStore
from stages.ops.reward import Extras
from stages.processes.failures import Cause

MOST_EXTRAS, LONGEST_NAME, LONGEST_TEXT = 64, 100, 2000  # for one sample
Runs = Literal["in_turn", "as_tasks", "in_threads"]  # one call at a time in the main thread, or many in flight
Answers = dict[str, Any]  # each `Answer.stored()`, by its sample's key


class Sample(NamedTuple):
    prompt: Prompt
    response: str
    row: dict[str, Any]
    open_reasoning: str = ""
    prompt_ids: list[int] | None = None
    response_ids: list[int] | None = None
    messages: list[Message] | None = None  # a multi-turn rollout's messages, from the assistant's first on
    environment: dict[str, str] | None = None  # the environment's final attributes, as Python literals

    def with_contents(self, change: Callable[[Any], Any]) -> "Sample":
        """Return the sample with `change` applied to each field that may hold images."""
        return self._replace(prompt=change(self.prompt), row=change(self.row), messages=change(self.messages))

    def as_text_alone(self) -> "Sample":
        return self.with_contents(as_text_alone)


@dataclass(frozen=True)
class Answer:
    score: float  # NaN with no `error` says that the reward does not apply
    error: str = ""  # why the score is missing: a traceback or a sentence
    cause: Cause = "sample"
    retry_after_s: float = 0.0
    extras: Extras = field(default_factory=dict)
    killed: bool = False  # its process ended, with every call that was in flight
    crashed: bool = False  # the process ended by itself, and not at the time limit

    def stored(self) -> Any:
        """Return the JSON form of an answer that has no `error`."""
        score = None if math.isnan(self.score) else self.score
        return {"score": score, "extras": self.extras} if self.extras else score

    @classmethod
    def from_stored(cls, stored: Any) -> "Answer":
        score, extras = (stored["score"], stored["extras"]) if isinstance(stored, dict) else (stored, {})
        return cls(math.nan if score is None else score, extras=extras)


@dataclass(frozen=True)
class TrainerState:
    """`TrainerState` says how far the run is, with the names of transformers' class. Steps are the optimizer's."""

    global_step: int = 0
    max_steps: int = 0
    episode: int = 0
    num_train_epochs: float | None = None  # these two are known with runtime.num_data_epochs
    epoch: float | None = None
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True

    @classmethod
    def at(cls, config: Config, episode: int, phase: str) -> "TrainerState":
        runtime = config.runtime
        mini_batches = runtime.sample_per_episode // (runtime.train_global_batch_size or runtime.sample_per_episode)
        steps = mini_batches * runtime.num_training_epoch
        done = episode - 1 if phase == "train" else episode  # an evaluation follows its episode's updates
        epochs = runtime.num_data_epochs
        epoch = epochs * done / runtime.num_episode if epochs else None
        return cls(done * steps, runtime.num_episode * steps, episode, epochs, epoch)


def samples_of(batch: Batch) -> list[tuple[str, Sample]]:
    """Return each sample with a key that survives a resume, unless the sample was generated anew and differs."""

    def column(name: str, default: Any) -> Any:
        return batch[name] if name in batch else [default] * len(batch)

    ids = [int(number) for number in batch["sample_id"]] if "sample_id" in batch else range(len(batch))
    tokens = [batch[name].tolist() if name in batch else [None] * len(batch) for name in ("prompt_ids", "response_ids")]
    texts = batch["prompt"], map(without_images, batch["response"]), column("row", {}), column("open_reasoning", "")
    turns = [messages and with_given_images(messages) for messages in column("rollout_messages", None)]
    samples = map(Sample, *texts, *tokens, turns, column("rollout_environment", None))
    return [(_key(number, sample), sample) for number, sample in zip(ids, samples, strict=True)]


def answer_of(result: Any, extras: dict[Any, Any] | None = None) -> Answer:
    try:
        is_number = hasattr(result, "__float__") and abs(float(result)) < 3.4e38  # scores are float32
    except (TypeError, ValueError, OverflowError, RuntimeError):  # an array of several, for one
        is_number = False
    if not is_number:
        return Answer(math.nan, f"ValueError: the reward is {result!r:.200}, which is not a finite number")
    return Answer(float(result), extras=plain_extras(extras or {}))


def plain_extras(extras: dict[Any, Any]) -> Extras:
    """Return the extras as finite numbers and short texts. Any other value becomes text."""
    if len(extras) > MOST_EXTRAS:
        raise ValueError(f"the reward gave {len(extras)} extra values for a sample, and the limit is {MOST_EXTRAS}")
    plain: Extras = {}
    for key, value in extras.items():
        if hasattr(value, "tolist") and np.size(value.tolist()) == 1:  # of NumPy or torch
            value = np.ravel(value.tolist())[0].item()
        name = str(key)[:LONGEST_NAME].encode(errors="replace").decode()
        if isinstance(value, int | float) and abs(value) < 1e300:
            plain[name] = value if type(value) in (bool, int) else float(value)
        elif value is not None and not isinstance(value, float):
            plain[name] = str(value)[:LONGEST_TEXT].encode(errors="replace").decode()
    return plain


def look_up(row: dict[str, Any], column: str, default: Any = None) -> Any:
    """Return a row's value. Dots name nested keys, and the reader may have put the name in lower case."""
    for name in (column, column.lower()):
        if name in row:
            return row[name]
    outer, dot, inner = column.partition(".")
    return look_up(row[outer], inner, default) if dot and isinstance(row.get(outer), dict) else default


def has_column(row: dict[str, Any], column: str) -> bool:
    return look_up(row, column, ...) is not ...


def _key(sample_id: int, sample: Sample) -> str:
    of_turns = () if sample.messages is None else (sample.messages, sample.environment)
    return hashlib.sha256(ascii((sample_id, sample[:4], *of_turns)).encode()).hexdigest()[:32]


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
    keeps_time = False  # whether it has time limits of its own, in the place of `call.timeout_s`
    further_columns: tuple[str, ...] = ()  # which of `prompt_ids`, `open_reasoning` and `rollout_environment` it reads
    takes_images = True

    def call(self, samples: list[Sample], state: TrainerState) -> RewardCall:
        raise NotImplementedError

    def needs(self) -> list[ColumnNeed]:
        return []

    def with_images(self, sample: Sample, store: ImageStore) -> Sample:
        """Return the sample with its images in the form that `call` takes."""
        return sample.with_contents(partial(with_lazy_images, store=store))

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
        self.further_columns = ("open_reasoning",) if sees_open_reasoning else ()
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


@dataclass
class Outage:
    """An `Outage` tells the driver that a reward could not be reached. Only a sample's own failure gives NaN."""

    reason: str
    answers: Answers = field(default_factory=dict)  # of the chunk's other samples, which need not be asked for again
    retry_after_s: float = 0.0
