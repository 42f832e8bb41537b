"""These ops answer the requests of an lm-eval task. The planner adds them, and each passes over the other's rows."""

import math
from typing import Any

import numpy as np

from stages.batch import Batch, Ragged
from stages.engines.base import Generator, Predictor
from stages.engines.responses import respond
from stages.ops.generate import sample_seeds
from stages.stage import Context, stage

COLD = 2.0**-20  # at this temperature the likeliest token has all the probability
SURELY_LIKELIEST = math.log(0.5)


def is_generated(requests: Batch) -> np.ndarray:
    """Return for each request whether it asks for a text, and not for a log-likelihood."""
    return np.array([sampling is not None for sampling in requests["sampling"]], bool)


def as_samples(answered: Batch) -> Batch:
    """Return what is worth reading of the requests and their answers. A generated text is the `response`."""
    generates = is_generated(answered)
    responses = [answered["generated" if own else "response"][row] for row, own in enumerate(generates)]
    shown = {name: answered[name] for name in ("sample_id", "group_id", "prompt", "loglikelihood") if name in answered}
    return Batch(shown | {"response": tuple(responses)})


@stage(reads=["prompt_ids", "sampling"], writes=["generated_ids", "generated"], needs="sampling", logs=[], settings=[])
def generate_until(batch: Batch, context: Context[Generator]) -> dict[str, Any]:
    is_own = is_generated(batch)
    own = batch.select(np.flatnonzero(is_own))
    responses = iter(respond(context.model, own, sample_seeds(own["sample_id"], context), own["sampling"]).response_ids)
    ids = Ragged.from_rows([next(responses) if generates else [] for generates in is_own], np.int32)
    return {"generated_ids": ids, "generated": context.model.decode(ids)}


@stage(
    reads=["prompt_ids", "response_ids", "sampling", "asks_greedy"],
    writes=["loglikelihood", "is_greedy"],
    needs="logprobs",
    logs=[],
    settings=[],
)
def loglikelihood(batch: Batch, context: Context[Predictor]) -> dict[str, np.ndarray]:
    """Add up each continuation's log-probabilities, and where that is asked, find whether each token is the likeliest.

    Both passes are made even for no rows, since with sharded weights the other replicas wait for them.
    """
    rows = np.flatnonzero(~is_generated(batch))
    logprobs = list(context.model.logprobs(batch.select(rows), 1.0))
    sums, is_greedy = np.full(len(batch), np.nan), np.zeros(len(batch), bool)
    sums[rows] = [tokens.sum(dtype=np.float64) for tokens in logprobs]
    is_greedy[rows] = [tokens.min() > SURELY_LIKELIEST for tokens in logprobs]
    in_doubt = np.flatnonzero(batch["asks_greedy"] & ~is_greedy)
    # A token that ties with one other has half of the probability, and counts as the likeliest.
    is_greedy[in_doubt] = [tokens.min() > -1 for tokens in context.model.logprobs(batch.select(in_doubt), COLD)]
    return {"loglikelihood": sums, "is_greedy": is_greedy}
