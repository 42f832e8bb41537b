"""These ops run supervised fine-tuning on given completions."""

from functools import partial

import numpy as np

from conf.schema import Config
from stages.batch import Batch
from stages.engines.base import Trainable
from stages.engines.inputs import ALLOWED, TEMPERATURES
from stages.epochs import log_own_metrics, loss_columns, optimize, step_metrics, weigh_tokens
from stages.own_loss import LOSS_SETTINGS, own_loss
from stages.stage import Context, stage


@stage(
    reads=["prompt_ids", "response_ids", "loss_mask"],
    optional=["usable"],
    needs="logprobs",
    trains=True,
    settings=[*LOSS_SETTINGS, "algorithm.loss_normalization"],
    loss_inputs=lambda bound: [*loss_columns(bound.reads), "logprobs", "entropy", "response_index"],
    logs=step_metrics("policy"),
)
def sft_update(batch: Batch, context: Context[Trainable]) -> None:
    from stages.losses import likelihood_loss

    own = own_loss(context.config.algorithm)
    loss, weigh = partial(likelihood_loss, own=own), partial(_weigh_rows_apart, context.config)
    batch = batch.without(ALLOWED, TEMPERATURES)  # a sample is imitated as any text is, however it was drawn
    results = optimize(batch, context, "policy", loss, weigh, entropy=bool(own and own.asks_for("entropy")))
    log_own_metrics(context, results, per="tokens")


def _weigh_rows_apart(config: Config, mini_batch: Batch) -> Batch:
    """Weigh the tokens, and give each sequence of a dialogue its own id, since one micro-batch cannot hold them all."""
    weighed = weigh_tokens(config, mini_batch)
    return weighed.with_columns(sample_id=np.arange(len(weighed))) if config.workflow.data == "completions" else weighed


@stage(reads=["logprobs", "loss_mask"], logs=["loss"], settings=[])
def token_loss(batch: Batch, context: Context[None]) -> None:
    """Log the mean cross-entropy of the tokens in `loss_mask`."""
    context.log_tokens("loss", batch, -batch["logprobs"].values)
