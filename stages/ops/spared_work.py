"""A policy update leaves out what cannot change its result: rows with no gradient, and a second forward pass."""

import numpy as np

from conf.schema import Config
from stages.batch import Batch, Ragged
from stages.engines.base import Trainable
from stages.engines.workload import Workload
from stages.epochs import HAS_GRADIENT, IN_FIRST_STEP, mini_batch_rows
from stages.ops.infer import policy_temperature
from stages.own_loss import BUILT_IN
from stages.stage import Context


def loss_is_advantage_alone(config: Config) -> bool:
    """Return whether a token whose advantage is 0 has a loss of exactly 0. A user's loss may have any term."""
    algorithm = config.algorithm
    has_kl_term = algorithm.kl_coef and algorithm.kl_in == "loss"
    return algorithm.loss in BUILT_IN and not algorithm.entropy_coef and not has_kl_term


def gains_by_own_old_logprobs(config: Config) -> bool:
    """Return whether an update that finds its own old log-probabilities computes fewer than a stage would."""
    may_tie = config.workflow.samples_per_prompt > 1 and loss_is_advantage_alone(config)
    return may_tie or Workload.of(config).steps_per_episode == 1


def with_gradients_marked(batch: Batch, context: Context[Trainable]) -> Batch:
    """Add the column `has_gradient`, if the update can skip the rows that have none."""
    config, advantages = context.config, batch["advantages"]
    if not (config.runtime.fast_paths and loss_is_advantage_alone(config)) or context.model.balances_experts:
        return batch
    may_weigh_kl = config.algorithm.kl_in == "loss" and "ref_logprobs" in batch and "kl_coef" in batch
    if may_weigh_kl and any(map(np.any, batch["kl_coef"])):  # a user's estimator has set a coefficient of its own
        return batch
    if not isinstance(advantages, Ragged):
        has_gradient = advantages != 0
    elif config.workflow.samples_per_prompt > 1:
        has_gradient = np.array([row.any() for row in advantages], dtype=bool)
    else:  # nothing ties, so no rank need read the others' advantages
        return batch
    first_step = _first_step(batch, context)
    if len(first_step) and not has_gradient[first_step].any():
        # A broken sampler makes every group tie, and only a row that is computed gives `logprob_gap`.
        has_gradient[first_step[batch["loss_mask"].lengths[first_step].argmax()]] = True
    return batch.with_columns(**{HAS_GRADIENT: has_gradient})


def computed_rows(batch: Batch) -> np.ndarray:
    """Return which rows the update runs through the model."""
    is_computed = np.ones(len(batch), dtype=bool)
    for name in ("usable", HAS_GRADIENT):
        if name in batch:
            is_computed &= batch[name].astype(bool)
    return is_computed


def with_old_logprobs(batch: Batch, context: Context[Trainable]) -> Batch:
    """Add the trainer's `old_logprobs` of the rows that a later step computes. The first step's own pass gives its."""
    in_first_step = np.zeros(len(batch), dtype=bool)
    if context.config.runtime.num_training_epoch == 1:
        in_first_step[_first_step(batch, context)] = True
    rows = np.flatnonzero(computed_rows(batch) & ~in_first_step)
    old = batch["sampler_logprobs"]  # these only fill the other rows
    if len(rows):
        found = context.model.logprobs_in_shares(batch.select(rows), policy_temperature(context.config))
        places = np.arange(len(batch))
        places[rows] = len(batch) + np.arange(len(rows))
        old = Batch.concat([Batch({"old": old}), Batch({"old": found})]).select(places)["old"]
    return batch.with_columns(old_logprobs=old, **{IN_FIRST_STEP: in_first_step})


def _first_step(batch: Batch, context: Context[Trainable]) -> np.ndarray:
    """Return the rows that the episode's first optimizer step trains on."""
    usable = batch["usable"].astype(bool) if "usable" in batch else np.ones(len(batch), dtype=bool)
    trained = (rows[usable[rows]] for rows in mini_batch_rows(batch, context))
    return next((rows for rows in trained if len(rows)), np.zeros(0, np.int64))
