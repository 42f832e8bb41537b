"""In on-policy distillation, a teacher grades each token that the student sampled."""

from functools import cache
from typing import Any

import numpy as np

from conf.errors import Refusal
from conf.schema import Config, ModelConfig
from stages import estimators
from stages.batch import Batch, Ragged
from stages.chat.loading import load_chat, template_text
from stages.chat.template import TemplateOptions
from stages.engines.base import Predictor
from stages.engines.inputs import ALLOWED
from stages.model_files.folders import model_config
from stages.model_files.metadata import text_config
from stages.ops.advantage import DISCOUNT_SETTINGS, stale_rows
from stages.ops.generate import phase_sampling
from stages.ops.registry import find_op
from stages.stage import Context, stage

# For a padding id that only the student's wider table has. The true -inf would leave no finite gradient.
UNKNOWN_TOKEN_LOGPROB = -30.0
GRADED = ["teacher_logprobs", "sampler_logprobs", "loss_mask"]


def _needs_sampled_evaluation(config: Config) -> None:
    if config.sampling.eval_temperature == 0 and config.workflow.best.endswith("reverse_kl"):
        raise Refusal(
            "With sampling.eval_temperature=0, eval_reverse_kl is no KL, so it cannot pick the best checkpoint.\n"
            "Leave the temperature out, or evaluate a reward too and set workflow.best=eval_reward_mean."
        )


@stage(
    reads=["prompt_ids", "response_ids"],
    writes=["teacher_logprobs"],
    needs="logprobs",
    logs=[],
    settings=[],
    role="teacher",
)
def teacher_logprobs(batch: Batch, context: Context[Predictor]) -> dict[str, Ragged]:
    """Ask the teacher at the temperature that sampled. An id beyond its table is shown to it as id 0."""
    ids = batch["response_ids"]
    width = text_config(model_config(context.model.spec.settings)).get("vocab_size") or np.inf
    known = ids.values < width
    readable = batch.with_columns(response_ids=ids.like(np.where(known, ids.values, 0)))
    ends = [token for token in _ends_to_pool(context.config, context.model.spec.settings) if token < width]
    temperature = phase_sampling(context.config, context.phase).temperature or 1.0
    # Within the student's nucleus alone, a student that is sure of a wrong token would have no distance to its teacher.
    logprobs = context.model.logprobs(readable.without(ALLOWED), temperature, alike=ends)
    return {"teacher_logprobs": logprobs.like(np.where(known, logprobs.values, np.float32(UNKNOWN_TOKEN_LOGPROB)))}


@stage(
    reads=GRADED,
    optional=["old_logprobs", "weight_version"],
    writes=["advantages"],
    logs=["reverse_kl"],
    settings=DISCOUNT_SETTINGS,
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


@stage(reads=GRADED, check=_needs_sampled_evaluation, logs=["reverse_kl"], settings=[])
def reverse_kl(batch: Batch, context: Context[None]) -> None:
    """Log KL(student, teacher) in nats a token, estimated from the student's samples."""
    _measure_reverse_kl(batch, context)


def _ends_to_pool(config: Config, teacher: ModelConfig) -> list[int]:
    """Return the tokens with which either model ends a turn, if the two differ in that, as a base and a chat model do.

    The teacher is then asked whether it would stop, and not by which token, or the student would unlearn to stop.
    """
    stages = [*config.workflow.stages.values(), *config.workflow.eval.values()]
    samplers = {stage.model for stage in stages if stage.model and stage.when and find_op(stage.op).needs == "sampling"}
    models = [teacher, *(config.models[name] for name in samplers)]
    template = template_text(config.data.chat_template)
    ends = {_ends_of(model.path, model.revision, model.trust_remote_code, template) for model in models}
    return sorted({token for _, stop_ids in ends for token in stop_ids}) if len(ends) > 1 else []


@cache
def _ends_of(path: str, revision: str | None, trusted: bool, template: str | None) -> tuple[int, tuple[int, ...]]:
    """Return a model's own EOS, and every token that stops it."""
    chat = load_chat(ModelConfig(path=path, revision=revision, trust_remote_code=trusted), TemplateOptions(template))
    return chat.tokenizer.eos_token_id, tuple(chat.stop_ids)


def _measure_reverse_kl(batch: Batch, context: Context[None]) -> np.ndarray:
    student = batch["old_logprobs" if "old_logprobs" in batch else "sampler_logprobs"]
    log_ratio: np.ndarray = student.values.astype(np.float64) - batch["teacher_logprobs"].values
    # With stale samples, only the sampler's own log-probabilities estimate a KL.
    is_stale = np.repeat(stale_rows(batch, context), student.lengths)
    as_sampled = batch["sampler_logprobs"].values.astype(np.float64) - batch["teacher_logprobs"].values
    context.log_tokens("reverse_kl", batch, np.where(is_stale, as_sampled, log_ratio))
    return log_ratio
