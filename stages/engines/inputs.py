"""A `ModelInput` is all that a forward pass knows of one sequence, in the sampler and in the trainer alike."""

# ruff: noqa: RUF009 (`input_column` is a `dataclasses.field`)

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from conf.schema import Config
from stages.batch import Batch, Ragged
from stages.engines.allowed import TokenSet, decode_sets
from stages.images.spans import IMAGE_SPANS, each_span, spans_between, spans_of

ROUTED_EXPERTS, ALLOWED, TEMPERATURES = "routed_experts", "allowed", "temperatures"
Per = Literal["sample", "position", "response", "span"]


class InputColumn(NamedTuple):
    """An `InputColumn` says how a field of `ModelInput` lies in the batch's column of the same name."""

    per: Per
    dtype: type
    is_sampled: Callable[[Config], Any] | None
    policy_only: bool


def input_column(
    per: Per, dtype: type, is_sampled: Callable[[Config], Any] | None = None, policy_only: bool = False
) -> Any:
    """Declare a field of `ModelInput` that is filled from the batch. A sample with an empty array gets None.

    `per` is "sample" for one value, "position" for one at each token but the last, or "response" for one at each
    response token. A "response" input changes only how its token is scored, and no hidden state.
    "span" is only for `image_spans`.
    `is_sampled` is a function of the `Config`, which returns whether generation writes the column in that run.
    Without one, another stage writes the column, and the sampler reads it too.
    With `policy_only`, the reference and the critic do not get the input.
    """
    return field(default=None, metadata={"column": InputColumn(per, dtype, is_sampled, policy_only)})


@dataclass(frozen=True)
class ModelInput:
    """A new input is one more `input_column` here, and its use in `Network.give`. docs/engines.md has the steps."""

    prompt: np.ndarray
    response: np.ndarray
    routed_experts: np.ndarray | None = input_column(  # [positions, layers with experts, experts per token]
        "position", np.int16, is_sampled=lambda config: config.algorithm.replay_routing, policy_only=True
    )
    # The column is always there, since a resume may change top-p while samples wait. Most runs leave its rows empty.
    allowed: Sequence[TokenSet | None] | None = input_column("response", np.int32, is_sampled=lambda config: True)
    temperatures: np.ndarray | None = input_column(
        "response", np.float32, is_sampled=lambda config: config.tasks or config.rollout.has_agent
    )
    image_spans: np.ndarray | None = input_column("span", np.int64)  # as stages/images/spans.py describes

    @classmethod
    def of(cls, prompt: Sequence[int], response: Sequence[int] = (), **inputs: Any) -> ModelInput:
        """Return the input for lists of ids as a `Chat` gives them, with their images."""
        spans = spans_of(chain(prompt, response))
        ids = np.array(prompt, np.int32), np.array(response, np.int32)
        return cls(*ids, **inputs, image_spans=spans if len(spans) else None)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)

    @cached_property
    def keyed_ids(self) -> np.ndarray:
        """Return all ids, with a negative number from its image's hash for each placeholder. Caches compare these."""
        ids = np.concatenate([self.prompt, self.response])
        if self.image_spans is not None:
            ids = ids.astype(np.int64)
            for span in each_span(self.image_spans):
                ids[span.start : span.stop] = span.high | -(2**63)
        return ids

    @cached_property
    def extra_inputs(self) -> bytes:
        """Return the bytes of what comes with the prompt beside its ids and images. Most prompts have none."""
        inputs = self._prompt_inputs().items()
        return b"".join(repr(name).encode() + np.asarray(value).tobytes() for name, value in inputs)

    @cached_property
    def cache_key(self) -> tuple[bytes, bytes]:
        """Return a key of the prompt. Sequences with equal keys may compute their prompt once."""
        has_images = self.image_spans is not None
        return (self.keyed_ids[: len(self.prompt)] if has_images else self.prompt).tobytes(), self.extra_inputs

    def as_prompt(self) -> ModelInput:
        """Return the input whose prompt is this prompt and this response."""
        return replace(self, prompt=np.concatenate([self.prompt, self.response]), response=self.response[:0])

    def outline(self) -> ModelInput:
        """Return a light copy by which to plan micro-batches. It has the same lengths and prompt, and no response."""
        copies: dict[str, Any] = {name: np.copy(value) for name, value in self._prompt_inputs().items()}
        spans = None if self.image_spans is None else spans_between(self.image_spans, 0, len(self.prompt))
        return ModelInput(self.prompt.copy(), np.broadcast_to(0, len(self.response)), **copies, image_spans=spans)

    def _prompt_inputs(self) -> dict[str, Any]:
        inputs = {}
        for name, column in INPUT_COLUMNS.items():
            value = getattr(self, name)
            if value is not None and column.per in ("sample", "position"):
                inputs[name] = value[: len(self.prompt)] if column.per == "position" else value
        return inputs


INPUT_COLUMNS: dict[str, InputColumn] = {one.name: one.metadata["column"] for one in fields(ModelInput) if one.metadata}


def sampled_inputs(config: Config) -> list[str]:
    """Return the input columns that generation writes under these settings."""
    return [name for name, column in INPUT_COLUMNS.items() if column.is_sampled and column.is_sampled(config)]


@dataclass(frozen=True)
class PassTokens:
    """`PassTokens` says where the tokens of some sequences lie among the `size` tokens of one forward pass."""

    inputs: Sequence[ModelInput]
    places: Sequence[np.ndarray] | np.ndarray  # for each input, its tokens' places in the pass
    positions: Sequence[np.ndarray] | np.ndarray  # and their positions in its own sequence
    size: int

    def gather(self, name: str, fill: Any) -> np.ndarray | None:
        """Return an input's value at each token of the pass, `fill` where a token has none, or None if none has."""
        gathered: np.ndarray | None = None
        for one, places, positions in zip(self.inputs, self.places, self.positions, strict=True):
            if getattr(one, name) is None:
                continue
            values = np.asarray(getattr(one, name))
            if INPUT_COLUMNS[name].per == "sample":
                values = values[None]
            else:
                is_known = positions < len(values)
                places, values = places[is_known], values[positions[is_known]]
            if gathered is None:
                gathered = np.full((self.size, *values.shape[1:]), fill, INPUT_COLUMNS[name].dtype)
            gathered[places] = values
        return gathered


def inputs_of(batch: Batch) -> list[ModelInput]:
    """Return a sequence for each sample, and one more for each prompt that `prompt_mask` marks inside a response."""
    return list(_sequences(batch))


def outlines_of(batch: Batch) -> list[ModelInput]:
    """Return the outline of each of `inputs_of(batch)`, and read as little of the journal as that takes."""
    batch = batch.without(*(name for name, column in INPUT_COLUMNS.items() if column.per == "response"))
    if "prompt_mask" not in batch:
        lengths = batch["response_ids"].lengths
        batch = batch.with_columns(response_ids=Ragged(np.broadcast_to(0, lengths.sum()), lengths))
    return [one.outline() for one in _sequences(batch)]


def samples_of_inputs(batch: Batch) -> np.ndarray:
    """Return, for each of `inputs_of(batch)`, its sample's place in the batch."""
    return np.repeat(np.arange(len(batch)), [1 + len(cuts) // 2 for cuts in _cuts(batch)])


def _sequences(batch: Batch) -> Iterator[ModelInput]:
    if not len(batch):
        return
    names = [name for name in INPUT_COLUMNS if name in batch]
    columns = [batch[name] for name in ("prompt_ids", "response_ids", *names)]
    for cuts, prompt, ids, *values in zip(_cuts(batch), *columns, strict=True):
        given = {name: value for name, value in zip(names, values, strict=True) if np.size(value)}
        if ALLOWED in given:
            given[ALLOWED] = decode_sets(given[ALLOWED], len(ids))
        bounds, positions_before = [0, *cuts.tolist(), len(ids)], 0
        spans, first_prompt = given.pop(IMAGE_SPANS, None), len(prompt)
        for number in range(0, len(bounds), 2):
            if number:
                prompt = ids[bounds[number - 1] : bounds[number]]
            if not len(prompt):
                raise ValueError("a prompt has no tokens, so nothing predicts the first token of its response")
            response = slice(bounds[number], bounds[number + 1])
            positions = slice(positions_before, positions_before + len(prompt) + len(ids[response]) - 1)
            parts = {"position": positions, "response": response}
            own = dict(given)
            for name, value in given.items():
                if INPUT_COLUMNS[name].per != "sample":
                    own[name] = value[parts[INPUT_COLUMNS[name].per]]
            if spans is not None:
                first, last = first_prompt + response.start - len(prompt), first_prompt + response.stop
                own[IMAGE_SPANS] = spans_between(spans, first, last)
            yield ModelInput(prompt, ids[response], **own)
            positions_before = positions.stop


def _cuts(batch: Batch) -> list[np.ndarray]:
    """Return, for each sample, where each of its later prompts begins and ends in `response_ids`."""
    if "prompt_mask" not in batch:
        return [np.zeros(0, np.int64)] * len(batch)
    return [np.flatnonzero(np.diff(mask, prepend=False)) for mask in batch["prompt_mask"]]
