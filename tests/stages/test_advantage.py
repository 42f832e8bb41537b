import json
from itertools import accumulate

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stages import estimators
from stages.ops import advantage
from stages.ops.advantage import discounted_returns, gae, group_advantage, leave_one_out
from stages.ops.preference import pick_pairs
from tests.stages.helpers import context_for, episode, metric, ragged

NAN = float("nan")


def test_the_reward_lands_on_the_last_real_token():
    """A reward one token late would be lost.

    Every token of responses of length 1, 3 and the maximum has return 1; a masked one has 0.
    """
    mask = ragged([[1], [1, 1, 1, 0], [1] * 8], bool)
    written = gae(episode([1, 1, 1], [1, 4, 8], loss_mask=mask), context_for(gamma=1.0, gae_lambda=1.0))
    assert written["returns"].tolist() == [[1], [1, 1, 1, 0], [1] * 8]


@pytest.mark.parametrize("hidden", [0, 100, NAN])
def test_a_masked_value_does_not_leak_into_gae(hidden):
    """A masked value must not reach other tokens' advantages, even as 0 times NaN."""
    batch = episode([1], [3], loss_mask=ragged([[1, 1, 0]], bool), values=ragged([[0, 0, hidden]]))
    written = gae(batch, context_for(gamma=1.0, gae_lambda=0.95, whiten_advantages=False))
    assert_allclose(written["advantages"].values, [0.95, 1, 0])
    assert_allclose(written["returns"].values, [0.95, 1, 0])


def test_whitening_uses_the_whole_episode():
    """Whitening by one rank's rows would give other statistics.

    The stage has no model, so it is called once with the rows of all ranks, a masked row included.
    """
    assert gae.needs is None
    mask = ragged([[1, 1, 1], [0], [1]], bool)
    batch = episode([0, 0, 0], [3, 1, 1], loss_mask=mask, values=ragged([[-1, -2, -3], [NAN], [-10]]))
    advantages = gae(batch, context_for(gamma=0.0))["advantages"]
    assert_allclose(advantages.values, [-0.8485, -0.5657, -0.2828, 0, 1.6971], atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_gae_is_the_weighted_sum_of_td_errors(seed):
    random, gamma, lam = np.random.default_rng(seed), 0.9, 0.8
    mask = ragged([random.random(length) < 0.7 for length in random.integers(0, 9, 6)], bool)
    rewards, values = (mask.like(random.normal(size=len(mask.values))) for _ in range(2))
    advantages = estimators.generalized_advantages(rewards, values, mask, gamma, lam)
    for counted, reward, value, got in zip(mask, rewards, values, advantages, strict=True):
        errors = reward[counted] + gamma * np.append(value[counted], 0)[1:] - value[counted]
        expected = [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(errors))]
        assert_allclose(got[counted], expected)
        assert not got[~counted].any()


@pytest.mark.parametrize("lam", [0, 1e-250, 0.01, 0.95, 1])
def test_gae_over_a_long_response_is_the_recurrence(lam):
    rewards = ragged([np.random.default_rng(0).normal(size=20_000)], np.float64)
    expected = list(accumulate(rewards.values[::-1], lambda later, reward: reward + lam * later))[::-1]
    values, mask = rewards.like(np.zeros(20_000)), rewards.like(np.ones(20_000, bool))
    assert_allclose(estimators.generalized_advantages(rewards, values, mask, 1.0, lam).values, expected, atol=1e-9)


@pytest.mark.parametrize("op", [group_advantage, leave_one_out, discounted_returns])
def test_equal_rewards_give_exactly_zero(op):
    """Rounding in a mean must not give tied rewards an advantage. Eight rewards of 0.7, and a group of one."""
    advantages = op(episode([0.7] * 8 + [3], groups=[0] * 8 + [1]), context_for(group=8))["advantages"]
    assert np.ravel(advantages.tolist()).tolist() == [0] * 9


@pytest.mark.parametrize("op", [group_advantage, leave_one_out])
def test_groups_come_from_ids_not_positions(op):
    """Groups told by position would mix prompts once rows are shuffled or dropped."""
    batch = episode([1, 2, 3, 9, 5, 5, 5, -1, 0, 4, 2], groups=[7] * 4 + [2] * 3 + [5] * 4)
    batch = batch.select(np.random.default_rng(0).permutation(11))
    advantages = op(batch, context_for(group=4))["advantages"]
    assert not advantages[batch["group_id"] == 2].any()
    for group in (5, 7):
        assert advantages[batch["group_id"] == group].all()
        assert advantages[batch["group_id"] == group].sum() == pytest.approx(0, abs=1e-6)


def test_an_episode_with_no_reward_at_all_stops_the_run():
    with pytest.raises(RuntimeError, match="missing for all 2"):
        gae(episode([NAN, NAN]), context_for())


@pytest.mark.parametrize(
    ("scale", "divisors"), [("group", [2**0.5, 8**0.5]), ("batch", [np.std([0, 2, 1, 5], ddof=1)] * 2)]
)
def test_grpo_scales_by_the_sample_deviation(scale, divisors):
    written = group_advantage(episode([0, 2, 1, 5], groups=[0, 0, 1, 1]), context_for(advantage_scale=scale))
    assert_allclose(written["advantages"], np.array([-1, 1, -2, 2]) / (np.repeat(divisors, 2) + 1e-4), rtol=1e-6)


def test_the_kl_lowers_the_reward_only_where_it_is_not_in_the_loss():
    batch = episode([1, 1], [2, 1], groups=[0, 0], ref_logprobs=ragged([[-1, -2], [-1]]))
    context = context_for(kl_coef=0.5)
    assert leave_one_out(batch, context)["advantages"].tolist() == [-1, 1]
    assert metric(context, "kl") == 2
    assert leave_one_out(batch, context_for(kl_coef=0.5, kl_in="loss"))["advantages"].tolist() == [0, 0]
    returns = discounted_returns(batch, context_for(kl_coef=0.5, gamma=0.5, whiten_advantages=False))["advantages"]
    assert returns.tolist() == [[-0.5, 0], [0.5]]


def test_the_kl_is_the_trainers_where_it_recomputed_the_logprobs():
    context = context_for()
    gae(episode([1], ref_logprobs=ragged([[-3]]), old_logprobs=ragged([[-1]])), context)
    assert metric(context, "kl") == 2


@pytest.mark.parametrize(("kl", "factor"), [(100, 1.02), (1.1, 1.01), (0, 0.98)])
def test_an_adaptive_coefficient_moves_towards_its_target_from_the_next_episode(kl, factor):
    batch = episode([1, 2], ref_logprobs=ragged([[-kl], [-kl]]))
    context = context_for(kl_coef=0.1, kl_target=1.0, kl_horizon=20)
    assert gae(batch, context)["kl_coef"].tolist() == [0.1, 0.1]
    context.state = json.loads(json.dumps(context.state))
    assert_allclose(gae(batch, context)["kl_coef"], 0.1 * factor)


@pytest.mark.parametrize(
    ("target", "changed", "expected"),
    [(1.0, "algorithm.kl_horizon", 0.7), (1.0, "algorithm.kl_coef", 0.1), (None, "algorithm.kl_target", 0.1)],
)
def test_an_adapted_coefficient_gives_way_to_a_new_setting(target, changed, expected):
    batch = episode([1, 2], ref_logprobs=ragged([[-1], [-1]]))  # on target
    context = context_for(kl_coef=0.1, kl_target=target)
    context.state, context.changed = {"kl_coef": 0.7}, frozenset([changed])
    assert gae(batch, context)["kl_coef"].tolist() == [expected] * 2
    assert context.state.get("kl_coef") == (expected if target else None)


def test_the_overlong_penalty_follows_the_clip_and_adds_to_that_for_truncation():
    batch = episode([9, 9, 9], [2, 3, 4], groups=[0, 0, 0], finish_reason=["stop", "stop", "length"])
    context = context_for(overlong_buffer=2, truncation_penalty=3.0, score_clip=1.0, advantage_scale="none")
    context.config.sampling.max_new_tokens = 4
    assert group_advantage(batch, context)["advantages"].tolist() == [1.5, 1.0, -2.5]


def test_a_rewritten_history_takes_none_of_the_tokens_that_the_overlong_penalty_counts():
    batch = episode([0, 0], [4, 4], groups=[0, 0])
    batch = batch.with_columns(prompt_mask=batch["loss_mask"].like(np.array([0, 1, 1, 0, 0, 0, 0, 0], bool)))
    context = context_for(overlong_buffer=2, advantage_scale="none")
    context.config.sampling.max_new_tokens = 4
    assert group_advantage(batch, context)["advantages"].tolist() == [0.5, -0.5]


def test_uniform_groups_and_truncated_responses_can_be_dropped():
    batch = episode([1, 1, 0, 1, 9], groups=[0, 0, 1, 1, 1], finish_reason=["stop"] * 4 + ["length"])
    context = context_for(drop_uniform_groups=True, drop_truncated=True, score_clip=2.0, advantage_scale="none")
    written = group_advantage(batch, context)
    assert written["usable"].tolist() == [False, False, True, True, False]
    assert written["advantages"].tolist() == [0, 0, -1, 0, 1]
    assert metric(context, "uniform_group_fraction") == 0.5
    assert group_advantage(batch, context_for())["usable"].all()


def test_online_dpo_pairs_the_best_with_the_worst():
    batch = episode([2, 7, 1, 4, 4, 4], groups=[0, 0, 0, 1, 1, 1])
    written = pick_pairs(batch, context_for(group=3))
    assert np.flatnonzero(written["usable"]).tolist() == [1, 2]
    assert np.flatnonzero(written["chosen"]).tolist() == [1]


@pytest.mark.parametrize("op", [group_advantage, leave_one_out, discounted_returns, pick_pairs, gae])
def test_every_estimator_logs_its_ties(op):
    """With a critic, the whole episode is compared, as one group."""
    shares = []
    for scores in ([2, 2, 2, 2], [2, 2, 5, 5], [2, 3, 5, 5]):
        context = context_for(group=2)
        op(episode(scores, groups=[0, 0, 1, 1]), context)
        total, count = context.metrics["uniform_group_fraction"]
        shares.append(total / count)
    assert shares == ([1, 0, 0] if op is gae else [1, 1, 0.5])


def test_a_cut_response_loses_the_penalty_after_the_clip():
    batch = episode([9, 1], groups=[0, 0], finish_reason=("length", "stop"))
    options = {"truncation_penalty": 10.0, "score_clip": 5.0, "kl_coef": 0.0}
    assert leave_one_out(batch, context_for(group=2, **options))["advantages"].tolist() == [-6, 6]
    assert pick_pairs(batch, context_for(group=2, **options))["chosen"].tolist() == [False, True]


@pytest.mark.parametrize("estimator", [gae, discounted_returns])
def test_blocks_of_tokens_give_what_one_block_does(estimator, monkeypatch):
    random = np.random.default_rng(0)
    lengths = [*random.integers(1, 30, 20).tolist(), 0, 70]
    columns = {name: ragged([random.normal(size=n) for n in lengths]) for name in ("values", "ref_logprobs")}
    mask = ragged([random.random(n) < 0.8 for n in lengths], bool)
    batch = episode([NAN, *random.normal(size=21)], lengths, loss_mask=mask, **columns)
    found = []
    for block_tokens in (10_000, 40):
        monkeypatch.setattr(advantage, "BLOCK_TOKENS", block_tokens)
        context = context_for(gamma=0.9, gae_lambda=0.8, kl_coef=0.1)
        written = estimator(batch, context)
        tokens = [written[name].values for name in ("advantages", "returns") if name in written]
        found.append(np.concatenate([*tokens, [metric(context, name) for name in context.metrics]]))
    assert_allclose(*found, atol=1e-5)
