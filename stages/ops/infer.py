"""These ops run a forward pass over existing responses, for their log-probabilities or their values."""

from conf.schema import Config
from stages.batch import Batch, Ragged
from stages.engines.base import Predictor
from stages.stage import Context, stage

AS_SAMPLED = "as_sampled"  # the planner gives this column to a reference that began as the sampler's equal


def policy_temperature(config: Config) -> float:
    """Return the temperature of every log-probability: the sampler's, or 1 if it is greedy or nothing is sampled."""
    is_sampled = config.workflow.data == "prompts" and config.sampling.temperature > 0
    return config.sampling.temperature if is_sampled else 1.0


@stage(reads=["prompt_ids", "response_ids"], writes=["logprobs"], needs="logprobs", logs=[], settings=[])
def logprobs(batch: Batch, context: Context[Predictor]) -> dict[str, Ragged]:
    if AS_SAMPLED in batch and context.model.version == 0 and not batch["weight_version"].any():
        return {"logprobs": batch[AS_SAMPLED]}
    return {"logprobs": context.model.logprobs(batch, policy_temperature(context.config))}


@stage(reads=["prompt_ids", "response_ids"], writes=["values"], needs="values", logs=[], settings=[])
def values(batch: Batch, context: Context[Predictor]) -> dict[str, Ragged]:
    return {"values": context.model.values(batch)}
