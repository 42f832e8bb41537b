"""Each update stage's loss and gradient against the paper's formula, written row by row in float64."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from stages import Batch
from stages.engines.base import Outputs, StepResult
from stages.epochs import mini_batches
from stages.losses import kl_estimate
from stages.ops.preference import dpo_update, reward_update
from stages.ops.update import ppo_policy_update, ppo_value_update
from stages.supervised import sft_update
from tests.stages.helpers import context_for, metric, ragged

LENGTHS = [1, 2, 7, 10, 4, 3]


class TableTrainer:
    """A trainer whose outputs are its parameters, so that a test sees the gradient of the loss itself."""

    spec = SimpleNamespace(name="trainer", dtype="fp32")
    rank_context = SimpleNamespace(device="cpu", rank=0)
    balances_experts = False

    def __init__(self, batch, groups_per_pass=1, skips=()):
        self.tokens = [torch.tensor(row, requires_grad=True) for row in batch["output"]]
        self.groups_per_pass, self.skips, self.steps = groups_per_pass, skips, 0

    def step(self, batch, loss, entropy=False, **_):
        groups, total, sums = batch.groups(), 0.0, {}
        for start in range(0, len(groups), self.groups_per_pass):
            micro = batch.select(np.concatenate(groups[start : start + self.groups_per_pass]))
            rows = [self.tokens[row] for row in micro["index"]]
            flat, first = torch.cat(rows), torch.stack([row[0] for row in rows])
            share, reported = loss(micro, Outputs(flat, flat.nan_to_num() ** 2 if entropy else None, flat, first))
            share.backward()
            total += share.item()
            sums = {name: sums.get(name, 0.0) + value.item() for name, value in reported.items()}
        self.steps += 1
        return StepResult(total, 1.0, 0.1, self.steps in self.skips, sums)

    def logprobs(self, batch, temperature):
        return batch["output"]


def sample_batch(recomputed=True):
    """Far enough off policy that every clip binds somewhere. One token is masked, and holds NaN."""
    random = np.random.default_rng(0)
    mask = ragged([[True] * length for length in LENGTHS], bool)
    mask = mask.like(np.arange(sum(LENGTHS)) != 5)
    output = -1 - random.random(sum(LENGTHS))

    def near(centre, spread):
        values = centre + spread * random.normal(size=len(output))
        return mask.like(np.where(mask.values, values, np.nan).astype(np.float32))

    return Batch(
        {
            "index": np.arange(6),
            "sample_id": np.arange(6),
            "group_id": np.array([0, 0, 1, 1, 2, 2]),
            "chosen": np.array([True, False, False, True, True, False]),
            "loss_mask": mask,
            "output": near(output, 0),
            "sampler_logprobs": near(output, 0.6 if recomputed else 0.3),
            "ref_logprobs": near(output, 0.5),
            "advantages": near(0, 1),
            "values": near(output, 0.4),
            "returns": near(output, 0.5),
            **({"old_logprobs": near(output, 0.3)} if recomputed else {}),
        }
    )


def assert_equals_reference(op, name, batch, reference, **algorithm):
    """`reference` gets, for each row, its counted tokens as float64 tensors by column name."""
    leaves = [torch.tensor(row, dtype=torch.float64, requires_grad=True) for row in batch["output"]]
    rows = []
    for row, counted in enumerate(batch["loss_mask"]):
        columns = {key: torch.tensor(column[row]).double() for key, column in batch.columns.items()}
        columns = {key: value[counted.tolist()] if value.dim() else value for key, value in columns.items()}
        rows.append(SimpleNamespace(**{**columns, "output": leaves[row][counted.tolist()]}))
    expected = reference(rows)
    expected.backward()
    for groups_per_pass in (1, 2, 3):
        context = context_for(TableTrainer(batch, groups_per_pass), **algorithm)
        op(batch, context)
        assert metric(context, f"{name}_loss") == pytest.approx(expected.item(), rel=1e-5)
        for got, leaf in zip(context.model.tokens, leaves, strict=True):
            assert_close(got.grad, leaf.grad.float(), rtol=1e-5, atol=1e-6)
    return context


def reduce(terms, normalization):
    if normalization == "sequence":
        return sum(row.mean() for row in terms) / len(terms)
    return torch.cat(terms).sum() / (len(terms) * 256 if normalization == "constant" else sum(map(len, terms)))


def surrogate(ratio, advantage, low=0.8, high=1.2):
    return -torch.where(advantage > 0, ratio.clamp(max=high), ratio.clamp(min=low)) * advantage


@pytest.mark.parametrize("normalization", ["token", "sequence", "constant"])
def test_ppo_with_entropy_asymmetric_clip_and_importance_weights(normalization):
    def reference(rows):
        terms = []
        for row in rows:
            weight = (row.old_logprobs.exp() / row.sampler_logprobs.exp()).clamp(max=1.5)
            ratio = row.output.exp() / row.old_logprobs.exp()
            terms.append(weight * surrogate(ratio, row.advantages, high=1.28) - 0.01 * row.output**2)
        return reduce(terms, normalization)

    options = {"clip_ratio_high": 1.28 - 1, "importance_cap": 1.5, "entropy_coef": 0.01}
    batch = sample_batch()
    context = assert_equals_reference(
        ppo_policy_update, "policy", batch, reference, loss_normalization=normalization, **options
    )
    ratio, advantage = np.exp(batch["output"].values - batch["old_logprobs"].values), batch["advantages"].values
    clipped = ((ratio > 1.28) & (advantage > 0)) | ((ratio < 0.8) & (advantage < 0))
    assert 0 < metric(context, "clip_fraction") == pytest.approx(clipped.sum() / (sum(LENGTHS) - 1))


@pytest.mark.parametrize(
    ("level", "times_ratio"), list(itertools.product(["token", "geometric_mean", "product"], [False, True]))
)
def test_grpo_gspo_and_rloo(level, times_ratio):
    def reference(rows):
        terms = []
        for row in rows:
            ratio = (row.output - row.sampler_logprobs).exp()
            ratio = {"token": ratio, "product": ratio.prod(), "geometric_mean": ratio.prod() ** (1 / len(ratio))}[level]
            odds = row.ref_logprobs.exp() / row.output.exp()
            kl = (odds - odds.log() - 1) * (ratio if times_ratio else 1)
            terms.append(surrogate(ratio, row.advantages) + 0.3 * kl)
        return reduce(terms, "sequence")

    batch = sample_batch(recomputed=False)
    batch = batch.with_columns(advantages=np.float32([1, -1, 0.5, -0.5, -2, 2]), kl_coef=np.full(6, 0.3))
    options = {"kl_in": "loss", "kl_times_ratio": times_ratio, "loss_normalization": "sequence"}
    assert_equals_reference(ppo_policy_update, "policy", batch, reference, ratio=level, **options)


@pytest.mark.parametrize("clip", [0.2, None])
def test_value_loss(clip):
    def reference(rows):
        terms = []
        for row in rows:
            held = row.values + (row.output - row.values).clamp(-clip, clip) if clip else row.output
            terms.append(torch.stack([row.output - row.returns, held - row.returns]).square().amax(0) / 2)
        return reduce(terms, "token")

    assert_equals_reference(ppo_value_update, "value", sample_batch(), reference, value_clip=clip)


def test_sft_loss():
    assert_equals_reference(
        sft_update, "policy", sample_batch(), lambda rows: -torch.cat([r.output for r in rows]).mean()
    )


def pairs(rows):
    return [(rows[0], rows[1]), (rows[3], rows[2]), (rows[4], rows[5])]


@pytest.mark.parametrize(("kind", "smoothing"), [("sigmoid", 0.0), ("sigmoid", 0.1), ("ipo", 0.0)])
def test_dpo_and_ipo(kind, smoothing):
    def reference(rows):
        total = 0
        for chosen, rejected in pairs(rows):
            better, worse = chosen.output - chosen.ref_logprobs, rejected.output - rejected.ref_logprobs
            if kind == "ipo":
                total += (better.mean() - worse.mean() - 1 / 0.6) ** 2
            else:
                chance = 1 / (1 + torch.exp(-0.3 * (better.sum() - worse.sum())))
                total -= (1 - smoothing) * chance.log() + smoothing * (1 - chance).log()
        return total / 3

    options = {"dpo_beta": 0.3, "dpo_loss": kind, "label_smoothing": smoothing}
    assert_equals_reference(dpo_update, "policy", sample_batch(), reference, **options)


def test_reward_model_loss():
    def reference(rows):
        scores = [(chosen.output[0], rejected.output[0]) for chosen, rejected in pairs(rows)]
        return sum(-(a.exp() / (a.exp() + b.exp())).log() + 0.01 * (a + b) ** 2 for a, b in scores) / 3

    assert_equals_reference(reward_update, "reward", sample_batch(), reference, center_scores_coef=0.01)


@pytest.mark.parametrize("log_ratio", [100.0, -100.0])
def test_a_huge_log_ratio_has_a_finite_value_and_gradient(log_ratio):
    """A gradient that overflows must never reach the weights."""
    logprobs = torch.zeros(1, requires_grad=True)
    kl = kl_estimate(logprobs, torch.tensor([log_ratio]))
    kl.backward()
    assert 0 < kl.item() < np.inf
    assert logprobs.grad.isfinite().all()

    batch = sample_batch()
    far = batch["output"].like(batch["output"].values + np.float32(log_ratio))
    context = context_for(TableTrainer(batch), kl_in="loss", ratio="product")
    ppo_policy_update(batch.with_columns(ref_logprobs=far, old_logprobs=far), context)
    assert np.isfinite(metric(context, "policy_loss"))
    assert all(row.grad.isfinite().all() for row in context.model.tokens)


def test_a_skipped_step_is_reported_and_all_of_them_stop_the_run():
    """A gradient that overflows must never reach the weights."""
    batch = sample_batch()
    context = context_for(TableTrainer(batch, skips={2, 4, 5, 6}))
    context.config.runtime.train_global_batch_size = 2
    ppo_value_update(batch, context)
    assert (metric(context, "value_steps"), metric(context, "value_skipped_steps")) == (2, 1)
    assert "skipped 1 of 3" in context.warnings[0]
    with pytest.raises(FloatingPointError, match=r"models\.trainer\.optimizer\.lr"):
        ppo_value_update(batch, context)


def test_unusable_rows_count_for_nothing():
    batch = sample_batch()
    dropped, absent = context_for(TableTrainer(batch)), context_for(TableTrainer(batch))
    ppo_policy_update(batch.with_columns(usable=np.arange(6) != 3), dropped)
    ppo_policy_update(batch.select([0, 1, 2, 4, 5]), absent)
    assert metric(dropped, "policy_loss") == metric(absent, "policy_loss")
    assert dropped.model.tokens[3].grad is None


@pytest.mark.parametrize(("recomputed", "usable"), [(True, True), (False, True), (False, False)])
def test_the_logprob_gap_is_measured_in_every_episode(recomputed, usable):
    batch = sample_batch(recomputed).with_columns(usable=np.full(6, usable))
    context = context_for(TableTrainer(batch))
    ppo_policy_update(batch, context)
    gaps = batch["old_logprobs" if recomputed else "output"].values - batch["sampler_logprobs"].values
    assert metric(context, "logprob_gap") == pytest.approx(np.nanmean(np.abs(gaps)))
    assert context.model.steps == usable


@pytest.mark.parametrize(
    ("gap", "dtype", "sync_frequency", "warns"),
    [(1e-5, "fp32", 1, False), (0.01, "fp32", 1, True), (0.01, "bf16", 1, False), (0.5, "fp32", 2, False)],
)
def test_a_gap_warns_unless_precision_or_a_chosen_lag_explains_it(gap, dtype, sync_frequency, warns):
    batch = sample_batch()
    sampled = batch["old_logprobs"].like(batch["old_logprobs"].values + np.float32(gap))
    context = context_for(TableTrainer(batch))
    context.episode = 2
    context.config.models["policy"].dtype, context.config.models["policy"].sync_frequency = dtype, sync_frequency
    ppo_policy_update(batch.with_columns(sampler_logprobs=sampled, weight_version=np.zeros(6, int)), context)
    assert any("logprob_gap" in warning for warning in context.warnings) == warns


def test_mini_batches_count_samples_keep_groups_and_depend_only_on_the_seed():
    samples = np.repeat(np.arange(14), 2)  # pairs: two rows a sample
    batch, context = Batch({"sample_id": samples, "group_id": samples // 2}), context_for()
    context.config.runtime.train_global_batch_size, context.config.runtime.num_training_epoch = 4, 2

    def order(rows):
        return [part["sample_id"].tolist() for part in mini_batches(rows, context)]

    parts = order(batch)
    assert [len(part) for part in parts] == [8, 8, 8, 4] * 2
    assert sorted(itertools.chain(*parts[:4])) == sorted(itertools.chain(*parts[4:])) == samples.tolist()
    assert all(len({sample // 2 for sample in part}) == len(part) // 4 for part in parts)
    assert parts[:4] != parts[4:]
    assert order(batch.select(np.random.default_rng(0).permutation(28))) == parts
    context.episode = 2
    assert order(batch) != parts
