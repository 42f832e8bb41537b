"""Sampling responses from the policy."""

from dataclasses import replace
from typing import Any

import numpy as np

from conf.schema import Config, SamplingConfig
from stages.batch import Batch
from stages.chat.stop_strings import check_stop_strings
from stages.engines.base import Generator
from stages.engines.sync_policy import version_before
from stages.seeds import derive_seed
from stages.stage import Context, stage


def phase_sampling(context: Context[object]) -> SamplingConfig:
    sampling = context.config.sampling
    if context.phase != "train" and sampling.eval_temperature is not None:
        return replace(sampling, temperature=sampling.eval_temperature)
    return sampling


def _check_generate(config: Config) -> None:
    check_stop_strings(config.sampling.stop)


@stage(
    reads=["prompt_ids"],
    writes=["response_ids", "response", "loss_mask", "sampler_logprobs", "finish_reason", "weight_version"],
    needs="sampling",
    check=_check_generate,
)
def generate(batch: Batch, context: Context[Generator]) -> dict[str, Any]:
    sampling, training = phase_sampling(context), context.phase == "train"
    # Every evaluation makes the same draws, so that two of them differ only by the weights.
    origin = (context.config.runtime.seed, context.phase, context.episode if training else 0)
    seeds = np.array([derive_seed(*origin, sample) for sample in batch["sample_id"].tolist()], dtype=np.int64)

    generated = context.model.generate(batch["prompt_ids"], seeds, sampling)

    ids = generated.response_ids
    versions = np.full(len(batch), generated.version, dtype=np.int64)
    context.count("response_tokens", len(ids.values))
    context.log("response_length", ids.lengths)
    context.log("truncated_fraction", [reason == "length" for reason in generated.finish_reason])
    if training:
        context.log("staleness", version_before(context.episode) - versions)
    return {
        "response_ids": ids,
        "response": context.model.decode(ids),
        "loss_mask": ids.like(np.ones(len(ids.values), dtype=bool)),
        "sampler_logprobs": generated.logprobs,
        "finish_reason": generated.finish_reason,
        "weight_version": versions,
    }
