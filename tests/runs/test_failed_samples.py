"""Whole runs in which rollouts and rewards fail."""

import numpy as np
import pytest

from flows.process.errors import RunFailed
from flows.store.journal import Round
from flows.store.row_scores import read_row_scores
from flows.store.samples import read_samples
from stages.batch import Batch
from tests.data.support import saved
from tests.rollout.support import save_caller
from tests.runs import unruly
from tests.support.in_process import resume, run
from tests.support.rounds import last_rollouts

CODE = unruly.__file__
NO_MODEL = "models.reward.path=null"


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


def held_out(tmp_path, answers):
    rows = [
        {"prompt": f"Question {number}", "answer": answer, "ground_truth": answer}
        for number, answer in enumerate(answers)
    ]
    return [f"runtime.eval_data_path={saved(tmp_path / 'rows.jsonl', rows)}", NO_MODEL]


@pytest.mark.parametrize(
    ("seed", "shift", "more"),
    [
        (1, -100, ["workflow=grpo"]),
        (2, -1, ["workflow=rloo", "runtime.refill=true"]),
        *(pytest.param(seed, 10 * seed - 50, ["workflow=grpo"], marks=pytest.mark.long) for seed in range(3, 9)),
    ],
)
def test_rollouts_that_raise_hang_or_meet_a_limit_gain_nothing_and_none_goes_uncounted(
    caller, tmp_path, seed, shift, more
):
    settings = [f"models.policy.path={caller}", NO_MODEL, f"runtime.seed={seed}", "runtime.num_episode=1", *more]
    settings += [f"rollout.environment={CODE}:Unruly", f"+rollout.environment_args.shift={shift}"]
    settings += [
        "rollout.max_turns=2",
        "rollout.timeout_s=3",
        "sampling.max_new_tokens=96",
        "rollout.max_turn_tokens=8",
    ]
    settings += ["workflow.samples_per_prompt=4", "runtime.sample_per_episode=24", "runtime.train_global_batch_size=24"]
    directory = run(tmp_path, *settings, "runtime.offload=never", "runtime.eval_at_start=false", "data.eval_limit=4")
    (row,), samples = directory.metrics.read(), read_samples(directory.path, "train", 1)
    (record,) = directory.journal.read(Round("train", 1), "advantage")
    advantages, usable = record.outcome.batch["advantages"], record.outcome.batch["usable"]
    failed = np.array([bool(sample["rollout_error"]) for sample in samples])
    groups = Batch({"group_id": np.array([sample["group_id"] for sample in samples])}).groups()
    mixed = [rows for rows in groups if 0 < failed[rows].sum() < len(rows)]
    assert mixed
    for rows in mixed:
        assert usable[rows].all()
        assert advantages[rows[failed[rows]]].max() < advantages[rows[~failed[rows]]].min()
    assert failed[~usable].all()
    assert row["logprob_gap"] < 1e-3, "a failed rollout is trained on as it was sampled"

    if "runtime.refill=true" in more:
        taken = max(last_rollouts(directory).items())[1].pending.position
        assert taken == row["groups_trained"] + row["groups_dropped"] + row["groups_pending"]
    else:
        assert (len(groups), row["reward_failures"]) == (6, failed.sum())
    evaluated = read_samples(directory.path, "eval", 1)
    worths = [sample.get("counted_as", sample["score"]) for sample in evaluated]
    assert (len(worths), row["eval_reward_mean"]) == (16, pytest.approx(np.mean(worths)))
    assert max(sample.get("counted_as", -np.inf) for sample in evaluated) <= row["eval_reward_min"]


def test_an_evaluation_covers_the_rows_whose_reward_failed(tmp_path):
    settings = ["workflow=evaluate", f"models.reward.function={CODE}:by_the_row"]
    directory = run(tmp_path / "run", *settings, *held_out(tmp_path, ["1", "raise", "raise", "raise"]))
    (row,) = directory.metrics.read()
    assert [row[f"eval_{name}"] for name in ("pass_at_1", "reward_mean", "reward_acc")] == [0.25] * 3
    assert [sample["score"] for sample in read_samples(directory.path, "eval", 1)] == [1, None, None, None]
    assert sorted(read_row_scores(directory.path, "eval", 1, "reward_mean").values()) == [(0, 1)] * 3 + [(1, 1)]


def test_a_policy_that_crashes_where_it_used_to_score_badly_is_no_better(tmp_path):
    settings = [f"models.reward.function={CODE}:fails_on_the_hard_row_later", "models.reward.call.batch_size=1"]
    settings += [*held_out(tmp_path, ["easy", "hard"]), f"runtime.data_path={tmp_path / 'rows.jsonl'}"]
    directory = run(tmp_path / "run", "workflow=reinforce_pp", *settings, "runtime.num_episode=1")
    before, (after,) = directory.metadata().baseline, directory.metrics.read()
    assert (before["eval_reward_mean"], after["eval_reward_failures"], after["eval_reward_mean"]) == (-5.5, 1, -10.5)


def test_an_agent_that_is_cut_off_earns_less_than_one_that_answers_at_a_cost(caller, tmp_path):
    settings = [f"models.policy.path={caller}", NO_MODEL, f"rollout.agent={CODE}:costly_agent", "data.eval_limit=1"]
    directory = run(
        tmp_path, "workflow=evaluate", *settings, "workflow.samples_per_prompt=16", "sampling.max_new_tokens=3"
    )
    scores = {(sample["finish_reason"], sample["score"]) for sample in read_samples(directory.path, "eval", 1)}
    assert scores == {("stop", -1), ("length", -2)}


def test_an_evaluation_that_no_reward_applies_to_stops(tmp_path):
    with pytest.raises(RunFailed, match="the reward is missing for all"):
        run(tmp_path, "workflow=evaluate", f"models.reward.function={CODE}:applies_to_nothing")


def test_a_best_metric_that_a_reward_does_not_give_stops_the_run_before_it_trains(tmp_path):
    settings = [f"models.reward.function={CODE}:by_the_row", *held_out(tmp_path, ["1"]), "workflow=reinforce_pp"]
    settings += [f"runtime.data_path={tmp_path / 'rows.jsonl'}", "runtime.num_episode=1"]
    with pytest.raises(RunFailed, match="Did you mean 'eval_reward_acc'"):
        run(tmp_path / "run", *settings, "workflow.best=eval_reward_accur")
    assert resume(tmp_path / "run", "workflow.best=eval_reward_acc").checkpoints.best().episode == 1


@pytest.mark.parametrize("own", [f"+workflow.stages.own.op={CODE}:shouts", f"algorithm.loss={CODE}:shouting_loss"])
def test_the_error_of_a_stage_has_a_size(tmp_path, own):
    with pytest.raises(RunFailed, match=r"failed.*: ValueError: Oh!") as failure:
        run(tmp_path, "workflow=sft", own)
    assert len(str(failure.value)) < 20_000
