"""A trial passes over the held-out sets that are tasks of lm-eval, and needs no lm-eval for that."""

import pytest

from conf.errors import Refusal

SETTINGS = ["--held-out", "+experiment=tiny", "workflow=grpo", "+runtime.eval_sets.arc=lm_eval:arc_easy"]


def test_a_trial_takes_the_rows_beside_a_benchmark(trial):
    (batch,) = trial(*SETTINGS)
    assert "score" in batch


def test_a_trial_of_benchmarks_alone_is_refused(trial):
    with pytest.raises(Refusal, match="all tasks of lm-eval"):
        trial(*SETTINGS, "runtime.eval_data_path=null")
