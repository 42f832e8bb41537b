"""TRL's `function(prompts=, completions=, completion_ids=, **columns)` gives a list, where None does not apply."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from statistics import fmean
from typing import Any

from conf.schema import Config
from conf.schema.reward import CallConfig
from stages.chat import Message, Prompt, as_turn, without_row_fields
from stages.images.references import has_images
from stages.images.store import ImageStore
from stages.processes.copies import copy_of
from stages.rewards.reward import (
    Answer,
    ColumnNeed,
    RewardCall,
    Sample,
    TrainerState,
    answer_of,
    has_column,
    plain_extras,
)
from stages.rewards.styles.base import StyledReward, code_of, one_each, value_of

GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
NOT_COLUMNS = ("prompt", "completion")  # TRL leaves these out of `**kwargs`
OF_IMAGES = ("image", "images")


class TrlReward(StyledReward):
    system, batched = "TRL", True
    _data_columns: tuple[str, ...] = ()

    def __init__(self, function: Callable[..., Any], signature: inspect.Signature, call: CallConfig) -> None:
        super().__init__(function, signature, call)
        code = code_of(function)  # it may take them from its `**kwargs`
        if "environments" in (*self.named, *(code.co_consts if code else ())):
            self.further_columns = ("rollout_environment",)

    def load(self, config: Config) -> None:
        self._data_columns = config.data_columns

    def needs(self) -> list[ColumnNeed]:
        return [self.need(name) for name in dict.fromkeys([*self.unfilled(GIVEN), *self.settings.columns])]

    def with_images(self, sample: Sample, store: ImageStore) -> Sample:
        """As in TRL, each message of a prompt has parts if the data has a column of images, even an empty one."""
        is_in_parts = has_images(sample.prompt) or any(name in sample.row for name in OF_IMAGES)
        sample = super().with_images(sample, store)
        if is_in_parts and not isinstance(sample.prompt, str):
            return sample._replace(prompt=list(map(_in_parts, sample.prompt)))
        return sample

    def call(self, samples: list[Sample], state: TrainerState) -> RewardCall:
        logs = _Logs(len(samples))
        given: dict[str, Any] = {
            "prompts": [without_row_fields(sample.prompt) for sample in samples],
            "completions": [_completion(sample) for sample in samples],
            "trainer_state": state,
            "log_metric": logs.log_metric,
            "log_extra": logs.log_extra,
        }
        if samples[0].response_ids is not None:
            given["completion_ids"] = [sample.response_ids for sample in samples]
        if samples[0].environment is not None:
            given["environments"] = [copy_of(sample.environment or {}) for sample in samples]
        return RewardCall(self.bound(self._columns(samples) | given), partial(_answers, logs))

    def hint(self, samples: list[Sample], error: Exception) -> str:
        if isinstance(samples[0].prompt, str) and "string indices must be integers" in str(error):
            return "As in TRL, completions are messages only where prompts are: data.as_chat=true makes them so."
        return ""

    def _columns(self, samples: list[Sample]) -> dict[str, list[Any]]:
        """Return the data's columns as lists. As in a `Dataset`, a row that lacks a column has None there."""
        names = [*self._data_columns, *(name for sample in samples for name in sample.row)]
        columns = {name: name for name in names if name not in NOT_COLUMNS}
        columns |= {name: name for name in self.named if any(has_column(sample.row, name) for sample in samples)}
        columns |= {name: name for name in self.unfilled(GIVEN)} | self.settings.columns
        return {name: [value_of(sample, [column]) for sample in samples] for name, column in columns.items()}


class _Logs:
    def __init__(self, count: int) -> None:
        self.count = count
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns[column].extend(values)

    def extras(self, row: int) -> dict[str, Any]:
        of_row = {name: values[row] for name, values in self._columns.items() if row < len(values)}
        return of_row | {name: fmean(values) for name, values in self._metrics.items()}


def _answers(logs: _Logs, result: Any) -> list[Answer]:
    answers = []
    for row, value in enumerate(one_each(result, logs.count)):
        if value is None or value != value:  # TRL itself turns None into NaN
            answers.append(Answer(math.nan, extras=plain_extras(logs.extras(row))))
        else:
            answers.append(answer_of(value, logs.extras(row)))
    return answers


def _in_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _completion(sample: Sample) -> Prompt:
    if sample.messages is not None:
        # TRL takes back the results that the policy had no room to read.
        turns = [at for at, message in enumerate(sample.messages) if message["role"] == "assistant"]
        return sample.messages[: turns[-1] + 1] if turns else [as_turn("")]
    return sample.response if isinstance(sample.prompt, str) else [as_turn(sample.response)]
