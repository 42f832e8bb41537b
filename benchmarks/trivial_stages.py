"""PPO's stages on models, with columns of a real size and no computing. They measure the driver."""

from typing import Any

import numpy as np

from stages.batch import Batch, Ragged
from stages.epochs import mini_batches
from stages.stage import Context, stage

TOKENS = 8000
TEXT = "word" * TOKENS  # four characters a token
SAMPLE = ["prompt_ids", "response_ids"]


def _noise(batch: Batch, seed: int, tokens: int = TOKENS) -> Ragged:
    random = np.random.default_rng([seed, *batch["sample_id"][:1]])
    return Ragged(-random.random(len(batch) * tokens, np.float32), np.full(len(batch), tokens))


@stage(
    reads=["prompt_ids"],
    writes=["response_ids", "response", "loss_mask", "sampler_logprobs", "finish_reason", "weight_version"],
    needs="sampling",
)
def generate(batch: Batch, context: Context, tokens: int = TOKENS) -> dict[str, Any]:
    logprobs = _noise(batch, 0, tokens)
    return {
        "response_ids": logprobs.like((logprobs.values * -100_000).astype(np.int32)),
        "response": tuple(f"{sample} {TEXT[: 4 * tokens]}" for sample in batch["sample_id"]),
        "loss_mask": logprobs.like(np.ones(len(logprobs.values), bool)),
        "sampler_logprobs": logprobs,
        "finish_reason": ("stop",) * len(batch),
        "weight_version": np.full(len(batch), context.episode - 1),
    }


@stage(reads=SAMPLE, writes=["logprobs"], needs="logprobs")
def logprobs(batch: Batch, context: Context) -> dict[str, Any]:
    return {"logprobs": _noise(batch, 1)}


@stage(reads=SAMPLE, writes=["values"], needs="values")
def values(batch: Batch, context: Context) -> dict[str, Any]:
    return {"values": _noise(batch, 2)}


@stage(reads=[*SAMPLE, "response"], writes=["score"], needs="scores")
def score(batch: Batch, context: Context) -> dict[str, Any]:
    return {"score": (batch["sample_id"] % 3).astype(np.float32)}


@stage(
    reads=[*SAMPLE, "loss_mask", "sampler_logprobs", "advantages"],
    optional=["ref_logprobs"],
    needs="logprobs",
    trains=True,
)
def policy_update(batch: Batch, context: Context) -> None:
    _read_every_row(batch, context)


@stage(reads=[*SAMPLE, "loss_mask", "values", "returns"], needs="values", trains=True)
def value_update(batch: Batch, context: Context) -> None:
    _read_every_row(batch, context)


def _read_every_row(batch: Batch, context: Context) -> None:
    for mini_batch in mini_batches(batch, context):
        context.count("tokens_read", len(mini_batch.loaded()["response_ids"].values))
