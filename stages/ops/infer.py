"""Forward passes over responses that exist: their log-probabilities and their values."""

from conf.schema import Config
from stages.batch import Batch, Ragged
from stages.engines.base import Predictor
from stages.stage import Context, stage


def policy_temperature(config: Config) -> float:
    """The temperature of every log-probability: the sampler's, or 1 where nothing is sampled or it is greedy."""
    return (config.workflow.data == "prompts" and config.sampling.temperature) or 1.0


@stage(reads=["prompt_ids", "response_ids"], writes=["logprobs"], needs="logprobs", logs=[], settings=[])
def logprobs(batch: Batch, context: Context[Predictor]) -> dict[str, Ragged]:
    return {"logprobs": context.model.logprobs(batch, policy_temperature(context.config))}


@stage(reads=["prompt_ids", "response_ids"], writes=["values"], needs="values", logs=[], settings=[])
def values(batch: Batch, context: Context[Predictor]) -> dict[str, Ragged]:
    return {"values": context.model.values(batch)}
