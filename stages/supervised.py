"""Supervised fine-tuning on given completions."""

from functools import partial

from stages.batch import Batch
from stages.engines.base import Trainable
from stages.epochs import optimize, weigh_tokens
from stages.stage import Context, stage


@stage(reads=["prompt_ids", "response_ids", "loss_mask"], optional=["usable"], needs="logprobs", trains=True)
def sft_update(batch: Batch, context: Context[Trainable]) -> None:
    from stages.losses import likelihood_loss

    optimize(batch, context, "policy", likelihood_loss, partial(weigh_tokens, context.config))


@stage(reads=["logprobs", "loss_mask"])
def token_loss(batch: Batch, context: Context[None]) -> None:
    """Logs the mean cross-entropy of the tokens that count."""
    context.log("loss", -batch["logprobs"].values[batch["loss_mask"].values])
