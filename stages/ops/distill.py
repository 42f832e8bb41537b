"""On-policy distillation: a teacher grades each token that the student sampled."""

from typing import Any

import numpy as np

from conf.errors import Refusal
from conf.schema import Config
from stages import estimators
from stages.batch import Batch, Ragged
from stages.engines.base import Predictor
from stages.model_files.folders import model_config
from stages.model_files.metadata import text_config
from stages.ops.generate import phase_sampling
from stages.stage import Context, stage

# For a padding id that only the student's wider table has. The true -inf would leave no finite gradient.
UNKNOWN_TOKEN_LOGPROB = -30.0


def _needs_sampled_evaluation(config: Config) -> None:
    if config.sampling.eval_temperature == 0 and config.workflow.best.endswith("reverse_kl"):
        raise Refusal(
            "With sampling.eval_temperature=0, eval_reverse_kl is no KL, so it cannot pick the best checkpoint.\n"
            "Leave the temperature out, or evaluate a reward too and set workflow.best=eval_reward_mean."
        )


@stage(reads=["prompt_ids", "response_ids"], writes=["teacher_logprobs"], needs="logprobs")
def teacher_logprobs(batch: Batch, context: Context[Predictor]) -> dict[str, Ragged]:
    """At the temperature that sampled. An id beyond the teacher's table is shown to it as id 0."""
    ids = batch["response_ids"]
    width = text_config(model_config(context.model.spec.settings)).get("vocab_size") or np.inf
    known = ids.values < width
    readable = batch.with_columns(response_ids=ids.like(np.where(known, ids.values, 0)))
    logprobs = context.model.logprobs(readable, phase_sampling(context).temperature or 1.0)
    return {"teacher_logprobs": logprobs.like(np.where(known, logprobs.values, np.float32(UNKNOWN_TOKEN_LOGPROB)))}


@stage(
    reads=["teacher_logprobs", "sampler_logprobs", "loss_mask"],
    optional=["old_logprobs"],
    writes=["advantages"],
)
def teacher_advantage(batch: Batch, context: Context[None]) -> dict[str, Any]:
    """A token's reward is the teacher's log-probability minus the student's. With `gamma`, later tokens count too."""
    algorithm, mask = context.config.algorithm, batch["loss_mask"]
    rewards = mask.like(-_measure_reverse_kl(batch, context))
    no_values = mask.like(np.zeros(len(mask.values)))
    advantages = estimators.generalized_advantages(rewards, no_values, mask, algorithm.gamma, lam=1.0)
    if algorithm.whiten_advantages:
        advantages = estimators.whitened(advantages, mask)
    return {"advantages": mask.like(advantages.values.astype(np.float32))}


@stage(reads=["teacher_logprobs", "sampler_logprobs", "loss_mask"], check=_needs_sampled_evaluation)
def reverse_kl(batch: Batch, context: Context[None]) -> None:
    """Logs KL(student, teacher) in nats a token, estimated from the student's samples."""
    _measure_reverse_kl(batch, context)


def _measure_reverse_kl(batch: Batch, context: Context[None]) -> np.ndarray:
    student = batch["old_logprobs" if "old_logprobs" in batch else "sampler_logprobs"]
    log_ratio: np.ndarray = student.values.astype(np.float64) - batch["teacher_logprobs"].values
    context.log("reverse_kl", log_ratio[batch["loss_mask"].values])
    return log_ratio
