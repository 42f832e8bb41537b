"""These helpers give each prompt of a batch its response, or the next part of it, through `Generator.complete`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conf.schema import SamplingConfig
from stages.batch import Batch, Ragged
from stages.engines.allowed import encode_sets
from stages.engines.base import Generated, Generator
from stages.engines.inputs import inputs_of
from stages.engines.requests import UNFINISHED, Request


def respond(
    model: Generator,
    prompts: Batch,
    seeds: np.ndarray,
    sampling: SamplingConfig | Sequence[SamplingConfig],
    begun: Ragged | None = None,
    records_sets: bool = False,
) -> Generated:
    """Sample a response to each of `prompts`, or add up to `sampling.tokens_per_round` tokens to each of `begun`.

    `sampling` is one for all, or one for each prompt.
    """
    samplings = [sampling] * len(prompts) if isinstance(sampling, SamplingConfig) else sampling
    budgets = [(begun is not None and one.tokens_per_round) or one.max_new_tokens for one in samplings]
    if begun is None:
        begun = Ragged.blank(len(prompts), np.int32)
    lengths = prompts["prompt_ids"].lengths
    longest = np.minimum([one.max_new_tokens for one in samplings], model.max_length - lengths).astype(np.int64)
    if (longest < 1).any() or (lengths < 1).any():
        raise ValueError(f"a prompt must have 1 token or more, and fewer than the model's {model.max_length}")
    left = np.maximum(longest - begun.lengths, 1)  # a resume may have lowered the limit under a begun response

    requests, inputs = [], inputs_of(prompts.with_columns(response_ids=begun))
    for one, seed, most, own in zip(inputs, seeds, np.minimum(left, budgets).tolist(), samplings, strict=True):
        request = Request(one, most, int(seed), own, records_sets=records_sets)
        requests.append(replace(request, seen=len(one) - 1) if len(one.response) else request)
    completions = model.complete(requests) if requests else []

    reasons = []
    for completion, most, budget in zip(completions, left, budgets, strict=True):
        why_cut = UNFINISHED if len(completion.ids) == budget < most else "length"
        reasons.append("stop" if completion.stopped else why_cut)
    experts = [one.routed_experts for one in completions if one.routed_experts is not None]
    sets = map(encode_sets, (one.allowed for one in completions), begun.lengths.tolist())
    return Generated(
        Ragged.from_rows([one.ids for one in completions], np.int32),
        Ragged.from_rows([one.logprobs for one in completions], np.float32),
        tuple(reasons),
        model.version,
        sum(one.cached_tokens for one in completions),
        Ragged.from_rows(experts, np.int16) if len(experts) == len(completions) else None,
        Ragged.from_rows(sets, np.int32),
    )


class Responding:
    """`Responding` gives an engine that has `complete` and a `chat` the other calls of `Generator`."""

    def generate(
        self: Any,
        prompt_ids: Ragged,
        seeds: np.ndarray,
        sampling: SamplingConfig,
        begun: Ragged | None = None,
        image_spans: Ragged | None = None,
    ) -> Generated:
        prompts = Batch({"prompt_ids": prompt_ids})
        if image_spans is not None:
            prompts = prompts.with_columns(image_spans=image_spans)
        elif self.spec.sees_images and self.chat.images.processor.placeholder_id in prompt_ids.values:
            raise ValueError("these prompts have images, so `generate` needs image_spans=batch['image_spans']")
        return respond(self, prompts, seeds, sampling, begun)

    def decode(self: Any, token_ids: Ragged) -> tuple[str, ...]:
        return tuple(map(self.chat.decode, token_ids.tolist()))
