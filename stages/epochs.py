"""Every update shares this loop over epochs and mini-batches, and these weights of a token in its mini-batch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from conf.schema import Config
from stages.batch import TASK, Batch, LazyRagged, Ragged
from stages.engines.base import LossFunction, StepResult, Trainable
from stages.engines.inputs import INPUT_COLUMNS
from stages.estimators import row_counts
from stages.seeds import derive_seed
from stages.stage import Context

OWN_METRIC = "loss_"  # the prefix of a metric of the user's loss
TERMS = "terms"  # after a task's prefix: the sum of its terms of the loss, before their weights
BOOKKEEPING = ("sample_id", "group_id", "prompt_ids", "response_ids", "loss_mask", "token_weight", "usable", TASK)
# An update may add these to its batch, each with a boolean for a row.
HAS_GRADIENT = "has_gradient"  # a row without one counts in every mean, and is not computed
IN_FIRST_STEP = "in_first_step"  # the row's old log-probabilities are those of the step's own forward pass
IS_FRESH = "is_fresh"  # the row was sampled by the weights that the episode updates


def mini_batches(batch: Batch, context: Context[Trainable]) -> Iterator[Batch]:
    return map(batch.select, mini_batch_rows(batch, context))


def mini_batch_rows(batch: Batch, context: Context[Trainable]) -> Iterator[np.ndarray]:
    """Yield the rows of each epoch's mini-batches. Groups are shuffled whole, so that they share their prompt."""
    runtime = context.config.runtime
    group_ids, group_of_row = np.unique(batch["group_id"], return_inverse=True)
    for epoch in range(runtime.num_training_epoch):
        random = np.random.default_rng(derive_seed(runtime.seed, "mini-batches", context.episode, epoch))
        order = np.lexsort((batch["sample_id"], random.permutation(len(group_ids))[group_of_row]))
        samples = Batch({"sample_id": batch["sample_id"][order]}).groups("sample_id")
        size = runtime.train_global_batch_size or max(len(samples), 1)
        for start in range(0, len(samples), size):
            yield order[np.concatenate(samples[start : start + size])]


def optimize(
    batch: Batch,
    context: Context[Trainable],
    name: str,
    loss: LossFunction,
    weigh: Callable[[Batch], Batch],
    **options: Any,
) -> list[StepResult]:
    """Take a step on the `usable` rows of each mini-batch, log under `name`, and return the steps that were made.

    `weigh` adds the weights that make a micro-batch's loss its share of the mini-batch's.
    """
    results: list[StepResult] = []
    for mini_batch in mini_batches(batch, context):
        if "usable" in mini_batch:
            mini_batch = mini_batch.select(np.flatnonzero(mini_batch["usable"]))
        if HAS_GRADIENT in mini_batch:
            options["only"] = mini_batch[HAS_GRADIENT]
        if len(mini_batch):
            results.append(context.model.step(weigh(mini_batch), loss, **options))

    made = [result for result in results if not result.skipped]
    model, skipped = context.model.spec.name, len(results) - len(made)
    if not results:
        context.warn(f"'{model}' was not updated: no sample of this episode is usable.")
    elif not made:
        raise FloatingPointError(
            f"No gradient of '{model}' was finite in episode {context.episode} (loss {results[0].loss}), so its "
            f"weights are unchanged. Look for huge rewards or advantages, or lower models.{model}.optimizer.lr."
        )
    elif skipped:
        context.warn(f"'{model}' skipped {skipped} of {len(results)} steps, because their gradient was not finite.")
    context.count(f"{name}_steps", len(made))
    context.count(f"{name}_skipped_steps", skipped)
    for result in made:
        context.log(f"{name}_loss", result.loss)
        context.log(f"{name}_grad_norm", result.grad_norm)
        context.log(f"{name}_lr", result.lr)
        if "router_loss" in result.sums:
            context.log(f"{name}_router_loss", result.sums["router_loss"])
        for logger in map(context.of_task, context.config.tasks):
            if logger.prefix + TERMS in result.sums:
                count = result.sums.get(f"{logger.prefix}pairs", result.sums.get(f"{logger.prefix}tokens"))
                logger.log(f"{name}_loss", result.sums[f"{logger.prefix}{TERMS}"], count=count)
    return made


def step_metrics(name: str) -> list[str]:
    """Return the names of what `optimize` and `log_own_metrics` log for the update `name`."""
    of_steps = ("steps", "skipped_steps", "loss", "grad_norm", "lr", "router_loss")
    return [*(f"{name}_{metric}" for metric in of_steps), f"{OWN_METRIC}*"]


def loss_columns(columns: Iterable[str]) -> list[str]:
    """Return the `columns` of an update that a user's loss over tokens may ask for."""
    hidden = {*BOOKKEEPING, *INPUT_COLUMNS, "prompt_mask", HAS_GRADIENT, IN_FIRST_STEP, IS_FRESH}
    return [column for column in columns if column not in hidden]


def log_means(context: Context[Trainable], results: list[StepResult], *names: str, per: str) -> None:
    """Log the means of `names` over what the steps computed, which for some step may be nothing."""
    for logger, result in product([context, *map(context.of_task, context.config.tasks)], results):
        for name in names:
            if logger.prefix + name in result.sums:
                logger.log(name, result.sums[logger.prefix + name], count=result.sums[logger.prefix + per])


def log_own_metrics(context: Context[Trainable], results: list[StepResult], per: str) -> None:
    """Log the metrics that a user's loss has returned beside its terms."""
    for result in results:
        log_means(context, [result], *(name for name in result.sums if name.startswith(OWN_METRIC)), per=per)


def weigh_tokens(config: Config, mini_batch: Batch) -> Batch:
    """Add the column `token_weight`. The loss is the sum of each token's term times its weight."""
    mask = mini_batch["loss_mask"]
    counts = row_counts(mask)
    rows = np.count_nonzero(counts)
    divisors = {
        "token": np.full(len(mask), counts.sum()),
        "sequence": rows * counts,
        "constant": np.full(len(mask), rows * config.max_new_tokens),
    }[config.algorithm.loss_normalization]
    weights = _TokenWeights(mask, np.maximum(divisors, 1))
    return mini_batch.with_columns(token_weight=LazyRagged.of(weights, mask.lengths, np.zeros(0, np.float32)))


@dataclass(frozen=True, eq=False)
class _TokenWeights:
    """`_TokenWeights` computes the weights on demand, since a rank needs only those of its own rows."""

    mask: Ragged
    divisors: np.ndarray

    def read_rows(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return map(np.divide, self.mask.read_rows(rows), self.divisors[rows])


def weigh_pairs(mini_batch: Batch) -> Batch:
    """Add the column `pair_weight`, which makes the loss the mean over pairs."""
    return mini_batch.with_columns(pair_weight=np.full(len(mini_batch), 1 / mini_batch["chosen"].sum()))


def pair_rows(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Return the chosen and the rejected row of each pair. A pair is a group."""
    order = np.argsort(batch["group_id"], kind="stable")
    preferred = np.asarray(batch["chosen"], dtype=bool)[order]
    chosen, rejected = order[preferred], order[~preferred]
    if not np.array_equal(batch["group_id"][chosen], batch["group_id"][rejected]):
        raise ValueError("each group needs one chosen and one rejected row")
    return chosen, rejected
