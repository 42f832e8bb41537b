"""Sampling responses from the policy."""

from dataclasses import replace
from typing import Any

import numpy as np

from conf.schema import Config, SamplingConfig
from stages.batch import Batch, Ragged
from stages.chat.stop_strings import check_stop_strings
from stages.engines.base import UNFINISHED, Generator
from stages.engines.sync_policy import version_before
from stages.seeds import derive_seed
from stages.stage import RESPONSE_INPUTS, Context, ResponseInput, stage

BEGUN = "begun_ids"  # the column of unfinished responses that a stage which `continues` gets in a round
LENGTH_METRICS = ["response_tokens", "response_length", "truncated_fraction", "staleness"]
COLUMNS = ["response_ids", "response", "loss_mask", "sampler_logprobs", "finish_reason", "weight_version"]
SETTINGS = [f"sampling.{name}" for name in ("temperature", "top_p", "top_k", "ignore_eos", "eval_temperature", "stop")]


def phase_sampling(context: Context[object]) -> SamplingConfig:
    sampling = context.config.sampling
    if context.phase != "train" and sampling.eval_temperature is not None:
        return replace(sampling, temperature=sampling.eval_temperature)
    return sampling


def _check_generate(config: Config) -> None:
    check_stop_strings(config.sampling.stop)


def _sampled_inputs(config: Config) -> list[ResponseInput]:
    return [entry for entry in RESPONSE_INPUTS if entry.is_sampled(config)]


@stage(
    reads=["prompt_ids"],
    writes=lambda config: [*COLUMNS, *(entry.column for entry in _sampled_inputs(config))],
    needs="sampling",
    check=_check_generate,
    logs=LENGTH_METRICS,
    settings=SETTINGS,
    continues=True,
    role="generation",
)
def generate(batch: Batch, context: Context[Generator]) -> dict[str, Any]:
    """Given `begun_ids`, it writes only the new tokens, and the text of the responses that they finish."""
    given = batch["prompt_ids"], sample_seeds(batch["sample_id"], context), phase_sampling(context)
    if BEGUN in batch:
        generated = context.model.generate(*given, batch[BEGUN])
        whole = batch[BEGUN].extended(generated.response_ids)
    else:
        generated = context.model.generate(*given)
        whole = generated.response_ids

    ids, reasons = generated.response_ids, np.array(generated.finish_reason, dtype=str)
    is_finished = reasons != UNFINISHED
    versions = np.full(len(batch), generated.version, dtype=np.int64)
    context.count("response_tokens", len(ids.values))
    context.log("response_length", whole.lengths[is_finished])
    context.log("truncated_fraction", reasons[is_finished] == "length")
    if context.phase == "train":
        context.log("staleness", version_before(context.episode) - versions)
    texts = iter(context.model.decode(whole.select(np.flatnonzero(is_finished))))
    columns: dict[str, Any] = {
        "response_ids": ids,
        "response": tuple(next(texts) if finished else "" for finished in is_finished),
        "loss_mask": ids.like(np.ones(len(ids.values), dtype=bool)),
        "sampler_logprobs": generated.logprobs,
        "finish_reason": generated.finish_reason,
        "weight_version": versions,
    }
    for entry in _sampled_inputs(context.config):
        if context.phase == "train" and len(batch):
            columns[entry.column] = getattr(generated, entry.sampled_as)
        else:  # an evaluation has no use for them, and they outweigh all the rest
            columns[entry.column] = Ragged(np.zeros(0, entry.dtype), np.zeros(len(batch)))
    return columns


def sample_seeds(sample_ids: np.ndarray, context: Context[object]) -> np.ndarray:
    runtime = context.config.runtime
    if context.phase != "train":  # every evaluation makes the same draws, so that two differ only by the weights
        origins = [(0, sample) for sample in sample_ids.tolist()]
    elif context.config.samples_in_rounds:  # ids count through the run, and a sample draws as it would without rounds
        places = (divmod(sample, runtime.sample_per_episode) for sample in sample_ids.tolist())
        origins = [(episodes_before + 1, sample) for episodes_before, sample in places]
    else:
        origins = [(context.episode, sample) for sample in sample_ids.tolist()]
    return np.array([derive_seed(runtime.seed, context.phase, *origin) for origin in origins], dtype=np.int64)
