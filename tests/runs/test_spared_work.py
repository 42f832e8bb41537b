"""Whole runs that skip tied groups, or take log-probabilities from another pass."""

import pytest
from safetensors.torch import load

from tests.engines.support import assert_close
from tests.support.in_process import Interrupted, resume, run, stop_at
from tests.support.results import metrics_of, outcome_of
from tests.support.rounds import SMALL

TYING = [
    *SMALL,
    *("models.reward.path=null", "models.reward.function=tests.support.wrapped:parity", "algorithm.kl_coef=0"),
    *("runtime.train_global_batch_size=2", "runtime.num_episode=3"),
    "models.ppo_policy.optimizer.eps=0.01",  # with a small one, AdamW would magnify rounding
]


def test_a_run_that_skips_equals_the_plain_one_and_resumes_bit_for_bit(tmp_path):
    settings = [*TYING, "algorithm.recompute_logprobs=always"]
    fast = outcome_of(run(tmp_path / "fast", *settings))
    shares = [row["computed_fraction"] for row in fast["metrics"]]
    assert 0 < min(shares) < 1

    with pytest.raises(Interrupted):
        run(tmp_path / "stopped", *settings, before_step=stop_at(3, "policy_update"))
    assert outcome_of(resume(tmp_path / "stopped")) == fast

    plain = ["runtime.fast_paths=false", "workflow.stages.old_logprobs.when=true"]
    plain = outcome_of(run(tmp_path / "plain", *TYING, *plain))
    assert [row["computed_fraction"] for row in plain["metrics"]] == [1, 1, 1]
    assert_close(*(load(outcome["export"]["model.safetensors"]) for outcome in (fast, plain)))


def test_the_reference_computes_only_once_the_policy_has_left_it(tmp_path):
    directory = run(tmp_path, *SMALL, "runtime.num_episode=2")
    steps = [step for step in directory.steps.read() if step["stage"] == "reference"]
    assert [step["ranks"][0]["tokens"] > 0 for step in steps] == [False, True]
    assert [row["kl"] != 0 for row in metrics_of(directory)] == [False, True]
