"""An update checks here that the sampler and the trainer are the same model."""

import numpy as np

from stages.batch import Batch
from stages.engines.base import StepResult, Trainable
from stages.engines.kinds import resolve_dtype
from stages.engines.sync_policy import SyncPolicy
from stages.epochs import log_means, mini_batches
from stages.ops.advantage import stale_rows
from stages.ops.infer import policy_temperature
from stages.stage import Context

GAP_TOLERANCE = {"fp32": 1e-3, "bf16": 0.05}


def check_logprob_gap(batch: Batch, context: Context[Trainable], results: list[StepResult]) -> None:
    """Log how far the sampler's log-probabilities are from the trainer's before its first step, and warn of a gap."""
    # Without old log-probabilities, only the first step sees the weights that sampled.
    measured = [result for result in (results if context.recomputes_logprobs else results[:1]) if result.sums]
    if measured and "old_logprobs" not in batch:
        total, count = (sum(result.sums[name] for result in measured) for name in ("logprob_gap", "tokens"))
        for logger in map(context.of_task, batch.task_rows()):
            of_task = [result.sums for result in measured if f"{logger.prefix}tokens" in result.sums]
            for sums in of_task:
                logger.log("logprob_gap", sums[f"{logger.prefix}logprob_gap"], count=sums[f"{logger.prefix}tokens"])
        if stale_rows(batch, context).any() and any(result.sums.get("fresh_tokens") for result in measured):
            log_means(context, measured, "fresh_logprob_gap", per="fresh_tokens")
    elif results and "old_logprobs" not in batch:  # the steps that computed any row were not finite
        return
    else:
        if "old_logprobs" not in batch:  # no step was made, so the weights are still those that sampled
            batch = next(mini_batches(batch, context))
            batch = batch.with_columns(old_logprobs=context.model.logprobs(batch, policy_temperature(context.config)))
        if context.model.rank_context.rank:  # only the first reports, and the others need not read these columns
            return
        total, count = _gap(batch)
        for task, rows in batch.task_rows().items():
            context.of_task(task).log("logprob_gap", *_gap(batch.select(rows)))
        is_stale = stale_rows(batch, context)
        for rows, logger in context.by_task(batch):
            if is_stale[rows].any() and not is_stale[rows].all():
                logger.log("fresh_logprob_gap", *_gap(batch.select(rows[~is_stale[rows]])))
    context.log("logprob_gap", total, count=count)

    config, trainer = context.config, context.model
    samplers = [config.models[name] for name, source in config.workflow.sync.items() if source == trainer.spec.name]
    lagging = stale_rows(batch, context).any()
    if lagging and (config.samples_in_rounds or any(SyncPolicy(sampler.sync_frequency).lags for sampler in samplers)):
        return
    on_gpu = trainer.rank_context.device == "cuda"
    dtypes = {trainer.spec.dtype, *(resolve_dtype(sampler, on_gpu) for sampler in samplers)}
    dtype = "bf16" if "bf16" in dtypes else "fp32"
    if total > GAP_TOLERANCE[dtype] * count:
        context.warn(
            f"logprob_gap is {total / count:.2g}, where {dtype} should stay under {GAP_TOLERANCE[dtype]}: the sampler "
            f"and '{trainer.spec.name}' are not the same model. Look for a missing sync or a stale cache."
        )


def _gap(batch: Batch) -> tuple[float, int]:
    """Return the sum of the absolute gaps, and the tokens that it is over."""
    total, count = 0.0, 0
    for old, sampled, counted in zip(batch["old_logprobs"], batch["sampler_logprobs"], batch["loss_mask"], strict=True):
        gaps = np.abs(old - sampled)[counted]
        total, count = total + float(gaps.sum(dtype=np.float64)), count + len(gaps)
    return total, count
