"""verl's `function(data_source=, solution_str=, ground_truth=, extra_info=)` gives a number, or a dict with `score`.

Its batch form has these names in the plural, and gives a list.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

from conf.schema import Config
from conf.schema.reward import CallConfig
from stages.rewards.reward import Answer, ColumnNeed, RewardCall, Sample, TrainerState, answer_of
from stages.rewards.styles.base import StyledReward, one_each, policy_tokenizer, value_of

COLUMNS = {
    "data_source": ("data_source",),
    "ground_truth": ("reward_model.ground_truth", "ground_truth"),
    "extra_info": ("extra_info",),
}


class VerlReward(StyledReward):
    system, ending = "verl", ""

    def __init__(self, function: Callable[..., Any], signature: inspect.Signature, call: CallConfig) -> None:
        super().__init__(function, signature, call)
        self._response = response_parameter(list(self.named)) or f"solution_str{self.ending}"
        self._info = f"extra_info{self.ending}"
        self._usual = {name + self.ending: columns for name, columns in COLUMNS.items()}
        self.require_filled([self._response, *self._usual])
        self._columns = self._usual | {name: (column,) for name, column in call.columns.items()}

    def load(self, config: Config) -> None:
        self._tokenizer = policy_tokenizer(config) if config.is_multi_turn else None

    def needs(self) -> list[ColumnNeed]:
        wanted = [*self.unfilled([self._response, self._info]), *self.settings.columns]
        return [self.need(name, *self._columns[name]) for name in dict.fromkeys(wanted)]

    def call(self, samples: list[Sample], state: TrainerState) -> RewardCall:
        (sample,) = samples
        return RewardCall(self.bound(self._keywords(sample)), lambda result: [_answer(result)])

    def _keywords(self, sample: Sample) -> dict[str, Any]:
        keywords = {name: value_of(sample, columns) for name, columns in self._columns.items()}
        info = keywords[self._info] or {}
        if isinstance(info, dict):
            keywords[self._info] = {"rollout_reward_scores": {}, **info, "num_turns": _num_turns(sample)}
        for name, one in self.named.items():
            if keywords.get(name, "") is None and one.default is not one.empty and not self.batched:
                del keywords[name]
        return keywords | {self._response: self._solution(sample)}

    def _solution(self, sample: Sample) -> str:
        """Decode as verl does: all that follows the prompt, with the tools' results and without special tokens."""
        if sample.messages is None or sample.response_ids is None or self._tokenizer is None:
            return sample.response
        known = [token for token in sample.response_ids if token < len(self._tokenizer)]
        return str(self._tokenizer.decode(known, skip_special_tokens=True))


class VerlBatchReward(VerlReward):
    batched, ending = True, "s"

    def call(self, samples: list[Sample], state: TrainerState) -> RewardCall:
        rows = [self._keywords(sample) for sample in samples]
        lists = {name: [row[name] for row in rows] for name in rows[0]}
        return RewardCall(self.bound(lists), lambda result: list(map(_answer, one_each(result, len(samples)))))


def response_parameter(names: list[str]) -> str | None:
    """Return the first parameter of a function `(response, ground_truth)`, which verl lets have any name."""
    is_own_name = names[1:2] == ["ground_truth"] and names[0] not in ("prompt", *COLUMNS)
    return names[0] if is_own_name and "solution_str" not in names else None


def _num_turns(sample: Sample) -> int:
    """Count as verl does: the prompt, each turn of the assistant, and the results between two turns as one."""
    turns = sum(message["role"] == "assistant" for message in sample.messages or ())
    return 2 * max(turns, 1)


def _answer(result: Any) -> Answer:
    if isinstance(result, tuple) and result:  # as verl's default_compute_score reads one
        return answer_of(result[0])
    if not isinstance(result, dict):
        return answer_of(result)
    if "score" not in result:
        return Answer(math.nan, f"KeyError: the function gave a dict with no 'score': {result!r:.200}")
    return answer_of(result["score"], {name: value for name, value in result.items() if name != "score"})
