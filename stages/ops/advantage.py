"""These ops turn scores into advantages. Each sees the whole episode, so no statistic depends on a rank.

Each also writes `usable`, the rows to train on, and `kl_coef`, the episode's coefficient.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from conf.errors import Refusal
from conf.schema import Config
from stages import estimators
from stages.batch import Batch, Ragged
from stages.engines.sync_policy import version_before
from stages.estimators import Moments
from stages.ops.failures import is_failure, with_failures_last
from stages.ops.generate import row_samplings
from stages.ops.reward import require_some_score
from stages.ops.sums import NORMALIZED
from stages.ops.task_scales import comparable_rows, normalized_by_task, with_lone_failures_last
from stages.stage import Context, algorithm_keys, stage

LOGS = ["kl", "kl_coef", "usable_fraction", "overlong_penalty", "uniform_group_fraction"]
OPTIONAL = ["old_logprobs", "ref_logprobs", "weight_version", "prompt_mask"]
READS = ["score", "loss_mask", "sampler_logprobs", "finish_reason"]
WRITES = ["advantages", "usable", "kl_coef"]
LENGTH_SETTINGS = algorithm_keys("drop_truncated", "truncation_penalty", "overlong_buffer", "overlong_penalty")
SETTINGS = [*LENGTH_SETTINGS, *algorithm_keys("score_clip", "kl_coef", "kl_in", "kl_target", "kl_horizon")]
SETTINGS += algorithm_keys("normalize_by_task")
DISCOUNT_SETTINGS = algorithm_keys("gamma", "whiten_advantages")
BLOCK_TOKENS = 1 << 17  # about this many tokens are worked on at a time, so that they stay in the CPU's cache


def needs_groups(config: Config) -> None:
    if config.workflow.samples_per_prompt < 2:
        raise Refusal(
            "This workflow compares the responses to one prompt, and a group of one has nothing to compare.\n"
            "Set workflow.samples_per_prompt to 2 or more."
        )


def check_overlong(config: Config) -> None:
    buffer, longest = config.algorithm.overlong_buffer, config.sampling.max_new_tokens
    if buffer > longest:
        raise Refusal(
            f"algorithm.overlong_buffer ({buffer}) counts the last tokens of sampling.max_new_tokens ({longest}), "
            "so it cannot be larger."
        )


def _only_logs_the_kl(config: Config) -> bool:
    """Return whether an estimator's log-ratios go into nothing but the metric `kl`, which can take the sampler's."""
    algorithm = config.algorithm
    return not algorithm.kl_coef or (algorithm.kl_in == "loss" and algorithm.kl_target is None)


_estimator = partial(
    stage, reads=READS, optional=OPTIONAL, writes=WRITES, logs=LOGS, spares_old_logprobs=_only_logs_the_kl
)
_within_groups = partial(_estimator, check=needs_groups, compares="groups")


@_estimator(
    reads=[*READS, "values"],
    writes=[*WRITES, "returns"],
    logs=[*LOGS, "value_explained_variance"],
    settings=[*SETTINGS, *DISCOUNT_SETTINGS, "algorithm.gae_lambda"],
)
def gae(batch: Batch, context: Context[None]) -> dict[str, Any]:
    """Compute PPO's generalized advantage estimate against a critic's `values`."""
    algorithm = context.config.algorithm
    experience = _Experience(batch, context, None)
    log_ties(batch, experience.scores, comparable_rows(batch), context)
    advantages, of_returns = _TokenAdvantages(batch["loss_mask"]), Moments()
    returns = np.zeros(batch["loss_mask"].lengths.sum(), np.float32)
    by_task = dict.fromkeys(batch.task_rows(), (Moments(), Moments()))  # of the advantages, and of the returns
    for block in experience.blocks(experience.scores):
        mask, values = block.mask, block.mask.like(block.batch["values"].values)
        found = estimators.generalized_advantages(block.rewards, values, mask, algorithm.gamma, algorithm.gae_lambda)
        advantages.add(block, found)
        counted = (found.values + values.values)[mask.values]
        returns[block.tokens][mask.values], of_returns = counted, of_returns.with_more(counted)
        for task, rows in block.batch.task_rows().items():
            own, (of_errors, of_own_returns) = np.isin(mask.row_index[mask.values], rows), by_task[task]
            by_task[task] = of_errors.with_more(found.values[mask.values][own]), of_own_returns.with_more(counted[own])
    if of_returns.variance:
        context.log("value_explained_variance", 1 - advantages.moments.variance / of_returns.variance)
    for task, (of_errors, of_returns) in by_task.items():
        if of_returns.variance:
            context.of_task(task).log("value_explained_variance", 1 - of_errors.variance / of_returns.variance)
    columns = experience.columns(advantages.finish(algorithm.whiten_advantages))
    return {**columns, "returns": batch["loss_mask"].like(returns)}


@_estimator(settings=[*SETTINGS, *DISCOUNT_SETTINGS], compares="groups")
def discounted_returns(batch: Batch, context: Context[None]) -> dict[str, Any]:
    """Compute the returns of REINFORCE++, which has no critic. In a group, the mean score is the baseline."""
    algorithm = context.config.algorithm
    in_groups = context.config.workflow.samples_per_prompt > 1
    groups = batch.groups() if in_groups else comparable_rows(batch)
    experience = _Experience(batch, context, groups if in_groups else None)
    scores = experience.scores
    log_ties(batch, scores, groups, context)
    if in_groups:
        scores = estimators.centred(scores, groups)
    advantages = _TokenAdvantages(batch["loss_mask"])
    for block in experience.blocks(scores):
        zeros = block.mask.like(np.zeros(len(block.mask.values)))
        advantages.add(block, estimators.generalized_advantages(block.rewards, zeros, block.mask, algorithm.gamma, 1.0))
    return experience.columns(advantages.finish(algorithm.whiten_advantages))


@_within_groups(
    optional=[*OPTIONAL, NORMALIZED], settings=[*SETTINGS, *algorithm_keys("drop_uniform_groups", "advantage_scale")]
)
def group_advantage(batch: Batch, context: Context[None]) -> dict[str, Any]:
    """Compute GRPO's advantage: each response's reward against the mean of its group."""
    groups, everything = batch.groups(), [np.arange(len(batch))]
    if context.config.algorithm.advantage_scale == "parts" and NORMALIZED not in batch:  # the score is the only part
        normalized = estimators.standardized(batch["score"].astype(np.float64), groups, groups)
        batch = batch.with_columns(**{NORMALIZED: np.where(np.isfinite(batch["score"]), normalized, np.nan)})
    experience = _Experience(batch, context, groups)
    experience.compare_within(groups)
    scale_groups = {"group": groups, "batch": everything, "parts": everything, "none": []}
    scale = scale_groups[context.config.algorithm.advantage_scale]
    return experience.columns(estimators.standardized(experience.response_rewards(), groups, scale))


@_within_groups(settings=[*SETTINGS, "algorithm.drop_uniform_groups"])
def leave_one_out(batch: Batch, context: Context[None]) -> dict[str, Any]:
    """Compute RLOO's advantage: each response's reward against the mean of the others in its group."""
    groups = batch.groups()
    experience = _Experience(batch, context, groups)
    experience.compare_within(groups)
    return experience.columns(estimators.minus_others_mean(experience.response_rewards(), groups))


def log_ratios(batch: Batch) -> Ragged:
    """Return each token's log-ratio of policy to reference, or 0 if there is no reference."""
    mask: Ragged = batch["loss_mask"]
    if "ref_logprobs" not in batch:
        return mask.like(np.zeros(mask.lengths.sum()))
    policy = batch["old_logprobs" if "old_logprobs" in batch else "sampler_logprobs"]
    return mask.like(np.subtract(policy.values, batch["ref_logprobs"].values, dtype=np.float64))


def log_kl(batch: Batch, context: Context[None]) -> np.ndarray:
    """Return each response's log-ratio of policy to reference, and log `kl`. With no reference it is 0, and unlogged.

    A log-ratio estimates a KL only under the weights that sampled, so `kl` takes a stale row's from the sampler.
    """
    kl = np.zeros(len(batch))
    if "ref_logprobs" not in batch:
        return kl
    as_sampled, is_stale = kl.copy(), stale_rows(batch, context)
    for rows in _block_rows(batch):
        block = batch.select(rows)
        kl[rows] = estimators.row_sums(log_ratios(block), block["loss_mask"])
        if is_stale[rows].any():
            as_sampled[rows] = estimators.row_sums(log_ratios(block.without("old_logprobs")), block["loss_mask"])
    context.log_rows("kl", batch, np.where(is_stale, as_sampled, kl))
    return kl


def stale_rows(batch: Batch, context: Context[Any]) -> np.ndarray:
    """Return which rows began with older weights than the episode updates."""
    if "weight_version" not in batch:
        return np.zeros(len(batch), dtype=bool)
    is_stale: np.ndarray = batch["weight_version"] < version_before(context.episode)
    return is_stale


def _block_rows(batch: Batch) -> list[np.ndarray]:
    numbers = batch["loss_mask"].ends // BLOCK_TOKENS
    return np.split(np.arange(len(batch)), np.flatnonzero(np.diff(numbers)) + 1) if len(batch) else []


def failed_rows(batch: Batch) -> np.ndarray:
    """Return which rows the policy left with no reward. A failure before its first token is not its doing."""
    failed = is_failure(batch["score"])
    rows = np.flatnonzero(failed)
    if "loss_mask" in batch:
        failed[rows] = estimators.row_counts(batch["loss_mask"].select(rows)) > 0
    return failed


def usable_rows(batch: Batch, scores: np.ndarray, context: Context[None]) -> np.ndarray:
    """Return which rows may be trained on. In `scores`, the failures have their rank."""
    require_some_score(batch, context)
    usable: np.ndarray = np.isfinite(scores)
    if context.config.algorithm.drop_truncated:
        usable &= np.array(batch["finish_reason"]) != "length"
    return usable


def shaped_scores(batch: Batch, context: Context[None]) -> np.ndarray:
    """Return the clipped scores less the length penalties. A missing reward stays NaN."""
    limit = context.config.algorithm.score_clip or np.inf
    scores = batch[NORMALIZED if NORMALIZED in batch else "score"].astype(np.float64)
    clipped: np.ndarray = np.where(np.isfinite(scores), scores, np.nan).clip(-limit, limit)
    return clipped - length_penalties(batch, context)


def length_penalties(batch: Batch, context: Context[None]) -> np.ndarray:
    """Return each response's penalty for being cut off, plus DAPO's soft penalty for coming near the limit."""
    algorithm = context.config.algorithm
    penalties = np.where(np.array(batch["finish_reason"]) == "length", algorithm.truncation_penalty, 0.0)
    if algorithm.overlong_buffer:
        longest = np.array([one.max_new_tokens for one in row_samplings(batch, context)])
        lengths = batch["loss_mask"].lengths
        if "prompt_mask" in batch:  # a history that an agent has rewritten takes none of the new tokens
            lengths = lengths - np.array([row.sum() for row in batch["prompt_mask"]], int)
        excess = lengths - (longest - algorithm.overlong_buffer)
        soft = algorithm.overlong_penalty * np.clip(excess / algorithm.overlong_buffer, 0, 1)
        context.log_rows("overlong_penalty", batch, soft)
        penalties = penalties + soft
    return penalties


def log_ties(batch: Batch, scores: np.ndarray, groups: list[np.ndarray], context: Context[None]) -> np.ndarray:
    """Log the share of `groups` whose scores are all equal, and return which rows are in the other groups."""
    has_signal = np.zeros(len(scores), dtype=bool)
    for rows in estimators.scored_groups(scores, groups):
        has_signal[rows] = np.ptp(scores[rows]) > 0
    is_first = np.zeros(len(scores), dtype=bool)
    is_first[[rows[0] for rows in groups if len(rows) > 1]] = True
    is_tied = is_first.copy()
    is_tied[[rows[0] for rows in groups if has_signal[rows].any()]] = False
    context.log_rows("uniform_group_fraction", batch, is_tied, where=is_first)
    return has_signal


class _Block(NamedTuple):
    """A `_Block` is a run of neighbouring rows of the episode."""

    batch: Batch
    tokens: slice  # where the rows' tokens lie among the episode's
    mask: Ragged  # true at the tokens that count, in the usable rows
    rewards: Ragged


class _TokenAdvantages:
    """`_TokenAdvantages` collects the blocks, and whitens them in place once the episode's moments are known."""

    def __init__(self, mask: Ragged) -> None:
        self._lengths, self.moments = mask.lengths, Moments()
        self._values = np.zeros(mask.lengths.sum(), np.float32)
        self._blocks: list[tuple[slice, Ragged]] = []

    def add(self, block: _Block, advantages: Ragged) -> None:
        self._blocks.append((block.tokens, block.mask))
        self._values[block.tokens] = advantages.values
        self.moments = self.moments.with_more(self._values[block.tokens][block.mask.values])

    def finish(self, whiten: bool) -> Ragged:
        for tokens, mask in self._blocks if whiten else ():
            self._values[tokens] = estimators.whitened(mask.like(self._values[tokens]), mask, self.moments).values
        return Ragged(self._values, self._lengths)


class _Experience:
    """`_Experience` holds what every estimator starts from: scores, KL penalties, and the usable rows."""

    def __init__(self, batch: Batch, context: Context[None], groups: list[np.ndarray] | None) -> None:
        """Rank each failure last in whichever of `groups` it belongs to, or with none among its task's rows."""
        algorithm = context.config.algorithm
        self.context, self._batch = context, batch
        self._kl = log_kl(batch, context)
        self.kl_coef = _take_kl_coef(context, self._kl)
        self._penalty_coef = self.kl_coef if algorithm.kl_in == "reward" else 0.0
        penalties = self._kl * self._penalty_coef
        scores, failed = shaped_scores(batch, context), failed_rows(batch)
        if algorithm.normalize_by_task:
            scores = normalized_by_task(scores, batch, context)
        self.scores = with_failures_last(scores, failed, groups or comparable_rows(batch), penalties)
        if groups is None and batch.task_rows():
            self.scores = with_lone_failures_last(self.scores, batch, failed, penalties, context)
        self.usable = usable_rows(batch, self.scores, context)

    def blocks(self, scores: np.ndarray) -> Iterator[_Block]:
        """Yield one block at a time, so that the episode's token columns are never in memory together."""
        start = 0
        for rows in _block_rows(self._batch):
            batch = self._batch.select(rows)
            mask = batch["loss_mask"]
            mask = mask.like(mask.values & np.repeat(self.usable[rows], mask.lengths))
            penalties = mask.like(log_ratios(batch).values * self._penalty_coef)
            tokens = slice(start, start + len(mask.values))
            start = tokens.stop
            yield _Block(batch, tokens, mask, estimators.token_rewards(scores[rows], penalties, mask))

    def response_rewards(self) -> np.ndarray:
        return self.scores - self._kl * self._penalty_coef

    def compare_within(self, groups: list[np.ndarray]) -> None:
        has_signal = log_ties(self._batch, self.scores, groups, self.context)
        if self.context.config.algorithm.drop_uniform_groups:
            self.usable &= has_signal

    def columns(self, advantages: Ragged | np.ndarray) -> dict[str, Any]:
        self.context.log_rows("usable_fraction", self._batch, self.usable)
        return {
            "advantages": advantages if isinstance(advantages, Ragged) else advantages.astype(np.float32),
            "usable": self.usable,
            "kl_coef": np.full(len(self.usable), self.kl_coef),
        }


def _take_kl_coef(context: Context[None], kl: np.ndarray) -> float:
    """Return this episode's KL coefficient. With `kl_target`, Ziegler et al.'s controller sets the next one."""
    algorithm = context.config.algorithm
    if algorithm.kl_target is None or "algorithm.kl_coef" in context.changed:
        context.state.pop("kl_coef", None)
    coef = float(context.state.get("kl_coef", algorithm.kl_coef))
    policy_trains = context.episode > algorithm.critic_warmup_episodes  # until then no coefficient moves the KL
    if algorithm.kl_target is not None and policy_trains and np.isfinite(kl).all():
        error = np.clip(kl.mean() / algorithm.kl_target - 1, -0.2, 0.2)
        context.state["kl_coef"] = float(coef * (1 + error * min(1.0, len(kl) / algorithm.kl_horizon)))
    context.log("kl_coef", coef)
    return coef
