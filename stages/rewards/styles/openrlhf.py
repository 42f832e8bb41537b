"""OpenRLHF's `function(queries, prompts, labels)` gives a dict with `rewards`, `scores` and `extra_logs`."""

import dis
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from conf.errors import Refusal
from conf.schema import Config
from conf.schema.reward import CallConfig
from stages.rewards.reward import Answer, ColumnNeed, RewardCall, Sample, TrainerState, answer_of
from stages.rewards.styles.base import StyledReward, code_of, one_each, policy_tokenizer, value_of

LABELS = ("label", "answer", "ground_truth", "reward_model.ground_truth", "solution")


class OneByOne(list[Any]):
    """`OneByOne` holds the results of calling the function once for each sample."""


class OpenRlhfReward(StyledReward):
    system, batched = "OpenRLHF", True
    further_columns = ("prompt_ids",)

    def __init__(self, function: Callable[..., Any], signature: inspect.Signature, call: CallConfig) -> None:
        super().__init__(function, signature, call)
        try:
            positional = list(signature.bind_partial("queries", "prompts", "labels", **call.args).arguments)[:3]
        except TypeError as error:
            raise Refusal(f"cannot be called as OpenRLHF's function(queries, prompts, labels): {error}.") from None
        self.require_filled(positional)
        third = positional[2] if len(positional) == 3 and positional[2] in call.columns else "labels"
        self._labels = self.need(third, *LABELS)
        self._needs_labels = third in call.columns or (len(positional) == 3 and _reads(function, positional[2]))
        self._more = [name for name in call.columns if name != third]
        self._takes_one = False

    def needs(self) -> list[ColumnNeed]:
        return [self._labels] * self._needs_labels + list(map(self.need, self._more))

    def load(self, config: Config) -> None:
        self._tokenizer = policy_tokenizer(config)

    def call(self, samples: list[Sample], state: TrainerState) -> RewardCall:
        return RewardCall(partial(self._run, samples), partial(_answers, len(samples)))

    def _run(self, samples: list[Sample]) -> Any:
        """Call with the batch, or with each sample if the function gives a single reward, as in newer OpenRLHF."""
        if not self._takes_one:
            result = self._ask(samples)
            self._takes_one = len(samples) > 1 and not inspect.isawaitable(result) and _is_single(result)
            if not self._takes_one:
                return result
        return OneByOne(self._ask([sample]) for sample in samples)

    def _ask(self, samples: list[Sample]) -> Any:
        prompts, queries = map(list, zip(*map(self._texts, samples), strict=True))
        labels = [value_of(sample, self._labels.columns, "") for sample in samples]
        more = {name: [value_of(sample, [self.settings.columns[name]]) for sample in samples] for name in self._more}
        return self.bound(more, queries, prompts, labels)()

    def _texts(self, sample: Sample) -> tuple[str, str]:
        """Return the templated prompt, and the same with the response. Special tokens stay."""
        if self._tokenizer is None or sample.prompt_ids is None or sample.response_ids is None:
            if not isinstance(sample.prompt, str):
                raise ValueError("a query is made from a chat's prompt_ids and response_ids, which this stage lacks")
            return sample.prompt, sample.prompt + sample.response
        known = [token for token in sample.response_ids if token < len(self._tokenizer)]
        start, whole = (self._tokenizer.decode(ids) for ids in (sample.prompt_ids, sample.prompt_ids + known))
        is_plain = isinstance(sample.prompt, str) and sample.messages is None  # a rollout puts it in the template
        prompt = str(sample.prompt) if is_plain else start
        return prompt, prompt + whole[len(start) :]


def _reads(function: Any, parameter: str) -> bool:
    """Return whether the function's code uses `parameter`. All are handed labels, and many never look at them."""
    code = code_of(function)
    if code is None:
        return False
    # From Python 3.13 on, one instruction may name two variables.
    loaded = [one.argval for one in dis.get_instructions(code) if "LOAD" in one.opname and "CONST" not in one.opname]
    return any(parameter in (names if isinstance(names, tuple) else [names]) for names in loaded)


def _answers(count: int, result: Any) -> list[Answer]:
    if isinstance(result, OneByOne):
        return [answer for one in result for answer in _answers(1, one)]
    result = result if isinstance(result, dict) else {"rewards": result}  # as its first releases took it
    if result.get("rewards") is None:
        raise ValueError(f"the function gave no 'rewards': {result!r:.200}")
    logs = dict(result.get("extra_logs") or {})
    if result.get("scores") is not None:
        logs["scores"] = result["scores"]
    columns = {name: _for_each(values, count) for name, values in logs.items()}
    rewards = one_each(_listed(result["rewards"]), count)
    return [answer_of(rewards[row], {name: values[row] for name, values in columns.items()}) for row in range(count)]


def _listed(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, list | tuple) else [values]


def _for_each(values: Any, count: int) -> list[Any]:
    """Return a logged value for each sample. A value for the whole batch is repeated."""
    listed = _listed(values)
    return listed if len(listed) == count else (listed[:1] or [None]) * count


def _is_single(result: Any) -> bool:
    rewards = result.get("rewards") if isinstance(result, dict) else result
    return rewards is not None and len(_listed(rewards)) == 1
