"""The op `generate` samples the policy's responses."""

from dataclasses import replace
from typing import Any

import numpy as np

from conf.schema import Config, SamplingConfig
from stages.batch import TASK, Batch, Ragged
from stages.chat.stop_strings import check_stop_strings
from stages.engines.base import Generator
from stages.engines.inputs import ALLOWED, ROUTED_EXPERTS, TEMPERATURES, sampled_inputs
from stages.engines.requests import UNFINISHED
from stages.engines.responses import respond
from stages.engines.sync_policy import version_before
from stages.seeds import derive_seed
from stages.stage import Context, stage

BEGUN = "begun_ids"  # the column of unfinished responses that a stage which `continues` gets in a round
LENGTH_METRICS = ["response_tokens", "response_length", "truncated_fraction", "staleness", "entropy"]
COLUMNS = ["response_ids", "response", "loss_mask", "sampler_logprobs", "finish_reason", "weight_version"]
SETTINGS = [f"sampling.{name}" for name in ("temperature", "top_p", "top_k", "ignore_eos", "eval_temperature", "stop")]


def records_sets(config: Config) -> bool:
    """Return whether the sets that tokens are drawn from are of any use, which they are not if nothing is trained."""
    return bool(config.workflow.stages)


def phase_sampling(config: Config, phase: str) -> SamplingConfig:
    sampling = config.sampling
    if phase != "train" and sampling.eval_temperature is not None:
        return replace(sampling, temperature=sampling.eval_temperature)
    return sampling


def row_samplings(batch: Batch, context: Context[Any]) -> list[SamplingConfig]:
    """Return the settings that each row is sampled with, which are those of its task."""
    by_task = {task: phase_sampling(alone, context.phase) for task, alone in context.config.by_task.items()}
    return [by_task[task] for task in batch[TASK]] if context.config.tasks else [by_task[""]] * len(batch)


def _columns_written(config: Config) -> list[str]:
    return [*COLUMNS, *(name for name in sampled_inputs(config) if name != TEMPERATURES or config.tasks)]


def _check_generate(config: Config) -> None:
    check_stop_strings(config.sampling.stop)


@stage(
    reads=["prompt_ids"],
    writes=_columns_written,
    needs="sampling",
    check=_check_generate,
    logs=LENGTH_METRICS,
    settings=SETTINGS,
    continues=True,
    role="generation",
)
def generate(batch: Batch, context: Context[Generator]) -> dict[str, Any]:
    """Sample a response to each prompt.

    Given `begun_ids`, the op writes only the new tokens, and the text of the responses that those finish.
    """
    begun: Any = batch.columns.get(BEGUN)
    seeds, samplings = sample_seeds(batch["sample_id"], context), row_samplings(batch, context)
    generated = respond(context.model, batch, seeds, samplings, begun, records_sets(context.config))
    whole = generated.response_ids if begun is None else begun.extended(generated.response_ids)

    ids, reasons = generated.response_ids, np.array(generated.finish_reason, dtype=str)
    is_finished = reasons != UNFINISHED
    versions = np.full(len(batch), generated.version, dtype=np.int64)
    for rows, logger in context.by_task(batch):
        logger.count("response_tokens", ids.lengths[rows].sum())
        finished = rows[is_finished[rows]]
        logger.log("response_length", whole.lengths[finished])
        logger.log("truncated_fraction", reasons[finished] == "length")
        if context.phase == "train":
            logger.log("staleness", version_before(context.episode) - versions[rows])
            log_entropy(generated.logprobs.select(rows).values, logger)
    texts = iter(context.model.decode(whole.select(np.flatnonzero(is_finished))))
    columns: dict[str, Any] = {
        "response_ids": ids,
        "response": tuple(next(texts) if finished else "" for finished in is_finished),
        "loss_mask": ids.like(np.ones(len(ids.values), dtype=bool)),
        "sampler_logprobs": generated.logprobs,
        "finish_reason": generated.finish_reason,
        "weight_version": versions,
        ALLOWED: generated.allowed,
    }
    if context.config.tasks:
        temperatures = np.array([one.temperature or 1.0 for one in samplings], np.float32)
        columns[TEMPERATURES] = ids.like(np.repeat(temperatures, ids.lengths))
    if context.config.algorithm.replay_routing:  # an evaluation has no use for them, and they outweigh all the rest
        is_trained_on = context.phase == "train" and len(batch)
        columns[ROUTED_EXPERTS] = generated.experts if is_trained_on else Ragged.blank(len(batch), np.int16)
    return columns


def log_entropy(logprobs: np.ndarray, context: Context[Any]) -> None:
    """Log the entropy of the weights that sampled. Under any others, minus a log-probability is a cross-entropy."""
    context.log("entropy", -float(logprobs.sum(dtype=np.float64)), count=len(logprobs))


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
