"""A sample with no reward ranks last, whatever the reward's scale."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conf.schema import Config
from flows.runtime.rounds.groups import dropped_groups
from stages.batch import Ragged
from stages.estimators import row_sums
from stages.ops.advantage import discounted_returns, gae, group_advantage, leave_one_out
from stages.ops.failures import NOT_APPLICABLE, is_failure, is_not_applicable
from stages.ops.preference import pair_accuracy, pick_pairs
from stages.ops.reward import pass_at_k
from stages.ops.sums import weighted_sum
from tests.stages.helpers import context_for, episode, metric, ragged

NAN = float("nan")
OPTIONS = st.fixed_dictionaries(
    {
        "kl_coef": st.sampled_from([0.0, 0.05, 5.0]),
        "kl_in": st.sampled_from(["reward", "loss"]),
        "score_clip": st.sampled_from([None, 0.5]),
        "truncation_penalty": st.sampled_from([0.0, 100.0]),
        "advantage_scale": st.sampled_from(["group", "batch", "none"]),
        "drop_uniform_groups": st.booleans(),
    }
)


def random_episode(seed, group):
    """Three levels of reward, so that groups often tie, with a third of the rewards missing."""
    random, rows = np.random.default_rng(seed), 12
    scale, shift = random.choice([1e-3, 1, 1e4]), random.choice([-50, -1, 0, 50])
    scores = scale * (shift + random.integers(0, 3, rows)).astype(float)
    scores[1:][random.random(rows - 1) < 0.35] = NAN
    lengths = random.integers(1, 6, rows).tolist()
    reference = ragged([scale * random.normal(size=length) for length in lengths])
    reasons = random.choice(["stop", "length"], rows).tolist()
    return episode(scores, lengths, np.arange(rows) // group, ref_logprobs=reference, finish_reason=reasons)


@pytest.mark.parametrize(
    ("op", "group"),
    [(group_advantage, 4), (leave_one_out, 4), (discounted_returns, 4), (discounted_returns, 1), (gae, 1)],
)
@given(seed=st.integers(0, 10**6), options=OPTIONS)
def test_a_failure_has_a_lower_advantage_than_every_scored_sample_that_it_is_compared_with(op, group, seed, options):
    batch = random_episode(seed, group)
    written = op(batch, context_for(group=group, gae_lambda=1.0, **options))
    advantages, failed = written["advantages"], np.isnan(batch["score"])
    if isinstance(advantages, Ragged):  # the first token answers for the whole response
        advantages = np.array([row[0] for row in advantages])
    for rows in batch.groups() if group > 1 else [np.arange(len(batch))]:
        failures, scored = rows[failed[rows]], rows[~failed[rows]]
        if len(failures) and len(scored):
            assert written["usable"][rows].all()
            assert advantages[failures].max() < advantages[scored].min()
        elif len(failures):
            assert not written["usable"][rows].any()


@pytest.mark.parametrize("missing", [NAN, np.inf, -np.inf])
@pytest.mark.parametrize("shift", [-1000, 0, 1000])
def test_a_failure_lies_the_range_of_its_group_below_the_lowest(missing, shift):
    batch = episode([shift + 1, missing, shift + 3], groups=[0, 0, 0])
    assert group_advantage(batch, context_for(advantage_scale="none"))["advantages"].tolist() == [0, -2, 2]


def test_a_failure_before_the_first_token_is_not_the_policys():
    batch = episode([1, NAN, 3], [1, 0, 1], groups=[0, 0, 0])
    written = leave_one_out(batch, context_for())
    assert (written["advantages"].tolist(), written["usable"].tolist()) == ([-2, 0, 2], [True, False, True])
    assert row_sums(gae(batch, context_for())["returns"], batch["loss_mask"]).tolist() == [1, 0, 3]


def test_online_dpo_rejects_a_failure_and_never_chooses_one():
    reasons = ["stop"] * 4 + ["length", "stop"]
    batch = episode([-5, NAN, NAN, NAN, 1, NAN], groups=[0, 0, 1, 1, 2, 2], finish_reason=reasons)
    written = pick_pairs(batch, context_for(group=2, drop_truncated=True))
    assert (np.flatnonzero(written["chosen"]).tolist(), np.flatnonzero(written["usable"]).tolist()) == ([0], [0, 1])


def test_refill_keeps_the_failures_that_teach():
    in_groups = episode([1, 1, 1, NAN, NAN, NAN], groups=[0, 0, 1, 1, 2, 2])
    assert dropped_groups(in_groups, ("unscored", "tied"), Config()) == {0: "tied", 2: "unscored"}
    assert dropped_groups(episode([NAN, NOT_APPLICABLE, 1]), ("unscored",), Config()) == {1: "unscored"}


def test_a_failure_fails_in_pass_at_k_and_only_a_prompt_without_a_reward_is_left_out():
    context = context_for(group=2)
    pass_at_k(episode([1, NAN, NAN, np.inf, NOT_APPLICABLE, NOT_APPLICABLE], groups=[0, 0, 1, 1, 2, 2]), context)
    assert (metric(context, "pass_at_1"), metric(context, "pass_at_2")) == (0.25, 0.5)


def test_a_pair_with_no_score_counts_as_wrong():
    context = context_for()
    pair_accuracy(episode([2, 1, NAN, 1], groups=[0, 0, 1, 1], chosen=np.array([True, False] * 2)), context)
    assert metric(context, "accuracy") == 0.5


def test_a_reward_that_passes_over_one_response_of_a_group_has_failed_on_it():
    part = np.array([-1, NOT_APPLICABLE, NOT_APPLICABLE, NOT_APPLICABLE], np.float32)
    total = weighted_sum(episode([0] * 4, groups=[0, 0, 1, 1], score_a=part), context_for(), weights={"score_a": 1})
    assert is_failure(total["score"]).tolist() == [False, True, False, False]
    assert is_not_applicable(total["score"]).tolist() == [False, False, True, True]


@pytest.mark.parametrize(("others", "weight", "total"), [(-3, 1, 7), (3, -1, 7), (3, 1, 10), (NOT_APPLICABLE, -1, 10)])
def test_a_response_that_one_part_of_a_sum_passes_over_escapes_no_penalty(others, weight, total):
    parts = {"score_a": np.array([NOT_APPLICABLE, others], np.float32), "score_b": np.float32([10, 10])}
    batch = episode([0, 0], groups=[0, 0], **parts)
    assert weighted_sum(batch, context_for(), weights={"score_a": weight, "score_b": 1})["score"][0] == total


def test_a_rollout_that_gives_no_reward_has_failed_where_others_give_one_and_nothing_else_does():
    batch, context = episode([0, 0], score_rollout=np.array([1, NOT_APPLICABLE], np.float32)), context_for()
    assert is_failure(weighted_sum(batch, context, weights={"score_rollout": 1})["score"]).tolist() == [False, True]
    assert metric(context, "reward_rollout_mean") == 0.5


def test_a_failure_makes_no_part_of_a_sum_look_better():
    parts = {"score_gain": [4, NAN], "score_debt": [-4, NAN], "score_cost": [4, NAN]}
    batch, context = episode([0, 0], **{name: np.float32(part) for name, part in parts.items()}), context_for()
    weighted_sum(batch, context, weights={"score_gain": 1, "score_debt": 1, "score_cost": -1})
    assert [metric(context, f"reward_{name}_mean") for name in ("gain", "debt", "cost")] == [2, -6, 6]


def test_a_single_prompt_may_defeat_a_reward_only_after_the_first_episode():
    batch, context = episode([NAN, NAN], groups=[0, 0]), context_for(group=2)
    with pytest.raises(RuntimeError, match="missing for all 2"):
        group_advantage(batch, context)
    context.episode = 2
    assert not group_advantage(batch, context)["usable"].any()
