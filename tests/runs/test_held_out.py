"""Named held-out sets, and training by passes over the data."""

from collections import Counter

import pytest

from conf.errors import Refusal
from flows.store.samples import read_samples
from tests.runs.test_steering import UNSAVED, column, stopped
from tests.support.in_process import resume, run
from tests.support.results import computed_twice, outcome_of

REWARD = "def score(prompt, response, row):\n    return row.get('worth', len(response))\n"


@pytest.fixture
def sets(tmp_path):
    """Each row of `low` is worth 1, and each of `high` 5."""
    for name, worth in (("low", 1), ("high", 5)):
        rows = (f'{{"prompt": "{name} {number}", "worth": {worth}}}\n' for number in range(2))
        (tmp_path / f"{name}.jsonl").write_text("".join(rows))
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "rw.py").write_text(REWARD)
    named = [f"+runtime.eval_sets.{name}={tmp_path / name}.jsonl" for name in ("low", "high")]
    return [f"models.reward.function={tmp_path}/code/rw.py:score", *named]


def test_each_set_has_its_own_metrics_and_samples_and_resumes_alone(tmp_path, sets):
    whole = run(tmp_path / "whole", *UNSAVED, *sets)
    for row in (whole.metadata().baseline, whole.metrics.read()[-1]):
        assert (row["eval_low_reward_mean"], row["eval_high_reward_mean"]) == (1, 5)
        assert row["eval_reward_mean"] != 3  # of runtime.eval_data_path
    assert {sample["row"]["worth"] for sample in read_samples(whole.path, "eval_high", 4)} == {5}
    resumed = resume(stopped(tmp_path / "broken", 4, "reward", *sets, "runtime.offload=always", name="eval"))
    assert (outcome_of(resumed), computed_twice(resumed)) == (outcome_of(whole), [])
    (whole.path / "samples" / "eval_low-000004.jsonl").unlink()
    assert outcome_of(resume(whole.path)) == outcome_of(resumed)


def test_with_named_sets_alone_their_mean_picks_the_best_checkpoint(tmp_path, sets):
    directory = run(tmp_path / "run", *UNSAVED, *sets, "runtime.eval_data_path=null", "runtime.keep_best=true")
    assert column(directory, "eval_reward_mean")[-1] == directory.checkpoints.best().best_metric == 3


def test_a_set_is_added_to_a_run_and_its_past_is_not_evaluated_with_new_weights(tmp_path, sets):
    directory = resume(stopped(tmp_path / "run", 3, "generation", *sets[:2]), sets[2])
    assert column(directory, "eval_low_reward_mean") == [None, 1, None, 1]
    assert column(directory, "eval_high_reward_mean") == [None, None, None, 5]
    assert [change.describe() for change in directory.metadata().changes] == ["held-out set eval_high added"]


def test_the_best_checkpoint_is_chosen_anew_only_when_its_own_set_changes(tmp_path, sets):
    settings = [*sets[:2], "workflow.best=eval_low_reward_mean", "runtime.num_episode=1"]
    directory = run(tmp_path / "run", *UNSAVED, *settings)
    with pytest.raises(Refusal, match=r"eval_sets\.high would have no effect"):
        resume(directory.path, sets[2])
    resume(directory.path, sets[2], "runtime.eval_data_path=null", "runtime.num_episode=2")
    assert directory.metadata().rescaled == []
    resume(directory.path, f"runtime.eval_sets.low={tmp_path}/high.jsonl", "runtime.num_episode=3")
    assert directory.metadata().rescaled == [3]


def test_an_evaluation_alone_takes_named_sets(tmp_path, sets):
    settings = [
        "workflow=evaluate",
        "runtime.data_path=null",
        "runtime.eval_data_path=null",
        "sampling.max_new_tokens=2",
    ]
    (row,) = run(tmp_path / "run", *settings, *sets).metrics.read()
    assert (row["eval_low_reward_mean"], row["eval_high_reward_mean"]) == (1, 5)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("+runtime.eval_sets.a/b=builtin:tiny_eval", "names a set 'a/b'"),
        ("+runtime.eval_sets.gone=gone.jsonl", r"gone\.jsonl"),
        ("+runtime.eval_sets.odd=['']", r"runtime\.eval_sets\.odd"),
    ],
)
def test_a_bad_set_is_refused_by_name(tmp_path, setting, message):
    with pytest.raises(Refusal, match=message):
        run(tmp_path, setting)


def test_epochs_show_each_row_that_often_and_more_can_follow(tmp_path):
    settings = ["workflow=sft", "data.limit=6", "runtime.sample_per_episode=4", "runtime.train_global_batch_size=4"]
    directory = run(tmp_path, *settings, "runtime.num_data_epochs=2")
    seen = Counter(sample["prompt"] for episode in (1, 2, 3) for sample in read_samples(tmp_path, "train", episode))
    assert (len(directory.metrics.read()), list(seen.values())) == (3, [2] * 6)
    steps = directory.steps.read()
    assert run(tmp_path, *settings, "runtime.num_data_epochs=2").steps.read() == steps
    assert len(resume(tmp_path, "runtime.num_data_epochs=3").metrics.read()) == 5
    assert len(resume(tmp_path, "runtime.num_episode=6").metrics.read()) == 6
    with pytest.raises(Refusal, match="Give one"):
        resume(tmp_path, "runtime.num_episode=9", "runtime.num_data_epochs=9")
