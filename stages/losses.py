"""Each loss returns a micro-batch's share of its mini-batch's loss, and sums to report.

The shares add up because `token_weight` and `pair_weight` were set on the whole mini-batch (see epochs.py).
The updates in ops/ hand a loss to a trainer, with the user's `own` loss if there is one (own_loss.py).
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from conf.schema import AlgorithmConfig
from conf.tasks import metric_prefix
from stages.batch import Batch, Ragged
from stages.engines.base import Outputs
from stages.epochs import IN_FIRST_STEP, IS_FRESH, TERMS, loss_columns, pair_rows
from stages.uploads import upload

Loss = tuple[Tensor, dict[str, Tensor]]
# A user's loss takes the inputs on offer and a tensor of the shape that is due. It returns terms, and sums to report.
LossTerms = Callable[[dict[str, Tensor], Tensor], Loss]
MAX_LOG_RATIO = 20.0  # clamped before exp: clamping after it leaves 0 * inf in the gradient


class CountedTokens:
    """`CountedTokens` selects a micro-batch's tokens in `loss_mask`, so that not even a NaN in the others can leak."""

    def __init__(self, batch: Batch, output: Tensor | None) -> None:
        assert output is not None, "the model's head does not give what this loss needs"
        mask = batch["loss_mask"]
        self._batch, self._device = batch, output.device
        self._index = np.flatnonzero(mask.values)
        self._rows = mask.row_index[self._index]
        self.row, self._places = upload(self._rows, output.device), upload(self._index, output.device)
        self.output = self.pick(output)

    def __getitem__(self, name: str) -> Tensor:
        """Return the column's value at each token. A per-row column is repeated along its row."""
        column = self._batch[name]
        values = column.values[self._index] if isinstance(column, Ragged) else column[self._rows]
        return upload(values, self._device, self.output.dtype)

    def pick(self, per_token: Tensor) -> Tensor:
        return per_token.index_select(0, self._places)

    def sums(self, terms: Tensor | None = None, **values: Tensor) -> dict[str, Tensor]:
        """Return the sums of the tokens' `values`, in all and by task. With `terms`, count the `tokens` too."""
        if terms is None:
            return _sums(**values) | _by_task(self._batch, self._rows, values)
        values["tokens"] = torch.ones_like(terms)
        return _sums(**values) | _by_task(self._batch, self._rows, {**values, TERMS: terms})

    def row_sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self._batch)).index_add(0, self.row, values)

    def row_means(self, values: Tensor) -> Tensor:
        return self.row_sums(values) / self.row_sums(torch.ones_like(values)).clamp(min=1)


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Return Schulman's k3, q/p - 1 - log(q/p), which is unbiased for KL(p, q) and never negative."""
    log_ratio = (ref_logprobs - logprobs).clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def policy_loss(algorithm: AlgorithmConfig, batch: Batch, outputs: Outputs, own: LossTerms | None = None) -> Loss:
    """Return w L + beta KL - c H, where w corrects for a sampler that differs from the trainer.

    L is -min(r A, clip(r) A), or CISPO's -stopgrad(min(r, cap)) A log p, or the user's `own`.
    """
    tokens = CountedTokens(batch, outputs.logprobs)
    logprobs, sampled, advantages = tokens.output, tokens["sampler_logprobs"], tokens["advantages"]
    old = tokens["old_logprobs"] if "old_logprobs" in batch else sampled
    if IN_FIRST_STEP in batch:
        old = torch.where(tokens[IN_FIRST_STEP].bool(), logprobs.detach(), old)

    ratio = _ratio(tokens, logprobs - old, algorithm.ratio)
    if own:
        terms, sums = own(_token_inputs(tokens, batch, outputs) | {"old_logprobs": old, "ratio": ratio}, logprobs)
    elif algorithm.loss == "cispo":
        terms = -ratio.detach().clamp(max=algorithm.cispo_cap) * advantages * logprobs
        sums = tokens.sums(clip_fraction=ratio > algorithm.cispo_cap)
    else:
        clipped = ratio.clamp(1 - algorithm.clip_ratio, 1 + (algorithm.clip_ratio_high or algorithm.clip_ratio))
        terms = -torch.minimum(ratio * advantages, clipped * advantages)
        sums = tokens.sums(clip_fraction=clipped * advantages < ratio * advantages)

    importance = _ratio(tokens, old - sampled, algorithm.importance_level)
    if algorithm.importance_mask:
        low, high = algorithm.importance_mask
        outside = (importance < low) | (importance > high)
        importance = importance.masked_fill(outside, 0)
        sums |= tokens.sums(importance_masked_fraction=outside)
    else:
        importance = importance.clamp(max=algorithm.importance_cap)
    terms = importance * terms

    if algorithm.kl_in == "loss" and "ref_logprobs" in batch:
        kl_coef = tokens["kl_coef"] if "kl_coef" in batch else algorithm.kl_coef
        kl = kl_estimate(logprobs, tokens["ref_logprobs"])
        terms = terms + kl_coef * (kl * ratio if algorithm.kl_times_ratio else kl)
    if outputs.entropy is not None:
        terms = terms - algorithm.entropy_coef * tokens.pick(outputs.entropy)

    gap = ((old if "old_logprobs" in batch else logprobs) - sampled).abs()
    if IS_FRESH in batch:
        is_fresh = tokens[IS_FRESH]
        sums |= tokens.sums(fresh_logprob_gap=gap * is_fresh, fresh_tokens=is_fresh)
    sums |= tokens.sums(terms, approx_kl=kl_estimate(old, logprobs), importance_weight=importance, logprob_gap=gap)
    return (terms * tokens["token_weight"]).sum(), sums


def value_loss(algorithm: AlgorithmConfig, batch: Batch, outputs: Outputs) -> Loss:
    """Return half the larger of two squared errors: the value's, and that of the value clipped around the old one."""
    tokens = CountedTokens(batch, outputs.values)
    values, old, returns = tokens.output, tokens["values"], tokens["returns"]
    reach = algorithm.value_clip or torch.inf
    error, clipped_error = (values - returns) ** 2, (values.clamp(old - reach, old + reach) - returns) ** 2
    terms = 0.5 * torch.maximum(error, clipped_error)
    loss = (terms * tokens["token_weight"]).sum()
    return loss, tokens.sums(terms, value_clip_fraction=clipped_error > error, value_mean=values)


def likelihood_loss(batch: Batch, outputs: Outputs, own: LossTerms | None = None) -> Loss:
    tokens = CountedTokens(batch, outputs.logprobs)
    if own:
        terms, sums = own(_token_inputs(tokens, batch, outputs), tokens.output)
        return (terms * tokens["token_weight"]).sum(), sums | tokens.sums(terms)
    return -(tokens.output * tokens["token_weight"]).sum(), tokens.sums(-tokens.output)


def dpo_loss(algorithm: AlgorithmConfig, batch: Batch, outputs: Outputs, own: LossTerms | None = None) -> Loss:
    """Return DPO's -log sigmoid(beta h), or IPO's (h - 1 / (2 beta))^2.

    h is the chosen row's log-ratio to the reference minus the rejected row's. IPO averages each over its tokens.
    """
    tokens, beta = CountedTokens(batch, outputs.logprobs), algorithm.dpo_beta
    ipo = algorithm.dpo_loss == "ipo"
    log_ratios = (tokens.row_means if ipo else tokens.row_sums)(tokens.output - tokens["ref_logprobs"])
    chosen, rejected, weights = _pairs(batch, log_ratios)
    gap = log_ratios[chosen] - log_ratios[rejected]
    if own:
        per_row = {
            "logprobs": tokens.row_sums(tokens.output),
            "ref_logprobs": tokens.row_sums(tokens["ref_logprobs"]),
            "lengths": tokens.row_sums(torch.ones_like(tokens.output)),
        }
        terms, logged = own(_pair_inputs(per_row, chosen, rejected), gap)
    elif ipo:
        terms, logged = (gap - 1 / (2 * beta)) ** 2, {}
    else:
        terms, logged = _bradley_terry(beta * gap, algorithm.label_smoothing), {}
    loss, sums = _over_pairs(batch, terms, beta * gap, weights)
    sums |= logged
    if "sampler_logprobs" in batch:
        gaps = (tokens.output - tokens["sampler_logprobs"]).abs()
        sums |= tokens.sums(tokens=torch.ones_like(gaps), logprob_gap=gaps)
    return loss, sums


def ranking_loss(algorithm: AlgorithmConfig, batch: Batch, outputs: Outputs, own: LossTerms | None = None) -> Loss:
    """Return -log sigmoid(chosen - rejected) + c (chosen + rejected)^2."""
    assert outputs.scores is not None, "a reward model needs a score head"
    chosen, rejected, weights = _pairs(batch, outputs.scores)
    better, worse = outputs.scores[chosen], outputs.scores[rejected]
    if own:
        terms, logged = own(_pair_inputs({"scores": outputs.scores}, chosen, rejected), better)
    else:
        terms, logged = _bradley_terry(better - worse, algorithm.label_smoothing), {}
    terms = terms + algorithm.center_scores_coef * (better + worse) ** 2
    loss, sums = _over_pairs(batch, terms, better - worse, weights)
    return loss, sums | logged


def _ratio(tokens: CountedTokens, log_ratio: Tensor, level: str) -> Tensor:
    """Return at each token its own ratio, or the product or geometric mean of its response's ratios."""
    if level != "token":
        over_row = tokens.row_sums if level == "product" else tokens.row_means
        log_ratio = over_row(log_ratio)[tokens.row]
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def _token_inputs(tokens: CountedTokens, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
    """Return each numeric column and the model's outputs, at the tokens that count."""
    numbers = [name for name, column in batch.columns.items() if not isinstance(column, tuple)]
    inputs = {name: tokens[name] for name in loss_columns(numbers)}
    inputs |= {"logprobs": tokens.output, "response_index": tokens.row}
    if outputs.entropy is not None:
        inputs["entropy"] = tokens.pick(outputs.entropy)
    return inputs


def _pairs(batch: Batch, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each pair's chosen row, its rejected row and its weight, on the device of `like`."""
    chosen, rejected = pair_rows(batch)
    weights = upload(batch["pair_weight"][chosen], like.device, like.dtype)
    return upload(chosen, like.device), upload(rejected, like.device), weights


def _pair_inputs(per_row: dict[str, Tensor], chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    sides = {"chosen": chosen, "rejected": rejected}
    return {f"{side}_{name}": values[rows] for side, rows in sides.items() for name, values in per_row.items()}


def _bradley_terry(margins: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)


def _over_pairs(batch: Batch, terms: Tensor, margins: Tensor, weights: Tensor) -> Loss:
    values = {"pairs": torch.ones_like(margins), "accuracy": (margins.sign() + 1) / 2, "margin": margins}
    return (terms * weights).sum(), _sums(**values) | _by_task(batch, pair_rows(batch)[0], {**values, TERMS: terms})


def _by_task(batch: Batch, rows: np.ndarray, values: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return each task's sums of `values`, whose entries are of these `rows` of `batch`."""
    sums: dict[str, Tensor] = {}
    for task, members in batch.task_rows().items():
        is_own = upload(np.isin(rows, members), next(iter(values.values())).device)
        sums |= _sums(**{metric_prefix(task) + name: value.float().where(is_own, 0) for name, value in values.items()})
    return sums


def _sums(**values: Tensor) -> dict[str, Tensor]:
    return {name: value.detach().float().sum() for name, value in values.items()}
