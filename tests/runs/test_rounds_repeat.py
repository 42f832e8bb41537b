"""A run that samples in rounds ends the same, bit for bit, whatever its timing and whatever it loses."""

import random
import time
from concurrent.futures import Future
from functools import cache
from threading import Event

import numpy as np
import pytest

from flows.cluster.calls import Call
from flows.store.journal import Round
from stages import stage
from stages.ops.generate import COLUMNS, generate
from stages.ops.registry import built_in_ops
from stages.worker.worker import Worker
from tests.runs.test_resume import flip_a_byte
from tests.support.in_process import InProcessWorkerGroups, Interrupted, fork, resume, run, stop_at
from tests.support.kills import states_left_by_a_kill
from tests.support.results import computed_twice, outcome_of
from tests.support.rounds import AHEAD, SMALL, WAYS, trained_samples

EACH_KEPT = ["runtime.save_episode_interval=1", "runtime.keep_checkpoints=9"]
WAIT_S = 120


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return cache(lambda way: run(tmp_path_factory.mktemp(way), *SMALL, *WAYS[way], *EACH_KEPT))


@pytest.mark.slow
def test_samples_that_were_stored_before_the_column_allowed_existed_are_trained_on(tmp_path, unbroken, monkeypatch):
    @stage(like=generate, writes=COLUMNS)
    def as_released(batch, context):
        return {name: column for name, column in generate(batch, context).items() if name != "allowed"}

    with monkeypatch.context() as patch:
        patch.setitem(built_in_ops(), "generate", as_released)
        patch.setattr("flows.plan.compiler.rounds.generate", as_released)
        with pytest.raises(Interrupted):
            run(tmp_path, *SMALL, *WAYS["all"], *EACH_KEPT, before_step=stop_at(3, "policy_update"))
    assert outcome_of(resume(tmp_path)) == outcome_of(unbroken("all"))


def delayed(side):
    """Before each of that side's steps, and a little before any other."""

    def before_step(schedule, step):
        time.sleep(0.06 if bool(schedule.round) == (side == "rollout") else random.random() / 100)

    return before_step


@pytest.mark.slow
@pytest.mark.parametrize("way", ["all", *(pytest.param(way, marks=pytest.mark.long) for way in list(WAYS)[:3])])
@pytest.mark.parametrize("side", ["rollout", "learn"])
def test_delays_change_nothing(tmp_path, unbroken, way, side):
    assert outcome_of(run(tmp_path, *SMALL, *WAYS[way], before_step=delayed(side))) == outcome_of(unbroken(way))


@pytest.mark.parametrize(
    ("way", "every"),
    [pytest.param("all", 19, marks=pytest.mark.slow), *(pytest.param(way, 1, marks=pytest.mark.long) for way in WAYS)],
)
def test_a_kill_at_any_write_loses_nothing(tmp_path, monkeypatch, way, every):
    settings = [*SMALL, *WAYS[way], "runtime.num_episode=3", "runtime.eval_episode_interval=0"]
    expected = outcome_of(run(tmp_path / "unbroken", *settings))
    with states_left_by_a_kill(tmp_path / "run", tmp_path, monkeypatch) as kills:
        run(tmp_path / "run", *settings, "runtime.keep_checkpoints=1", before_step=kills.freeze)
    assert len(kills.distinct()) > 30
    for killed in kills.distinct()[::every]:
        directory = resume(killed)
        assert outcome_of(directory) == expected, killed
        assert computed_twice(directory) == [], killed


def test_a_worker_that_is_lost_in_the_export_costs_no_record_of_the_last_episode(tmp_path, warned):
    died = Event()

    class Losing(InProcessWorkerGroups):
        def submit(self, worker_group, rank, lane, method, name, *args):
            if method is not Worker.export or died.is_set():
                return super().submit(worker_group, rank, lane, method, name, *args)
            (gone := Future()).set_exception(OSError("killed by the test"))
            died.set()
            return Call(worker_group, rank, name, gone)

    directory = run(tmp_path, *SMALL, *WAYS["instalments"], "runtime.num_episode=1", workers_class=Losing)
    assert warned().count("Restarting what was lost") == 1
    assert all(directory.journal.read(Round("train", 1), name) for name in ("advantage", "policy_update"))


def losing(model, episode, other, other_episode):
    """Worker groups of which one dies in a stage of `model`, while the group of `other` has begun one of its own."""
    other_began, died = Event(), Event()

    class Losing(InProcessWorkerGroups):
        def submit(self, worker_group, rank, lane, method, name, *args):
            is_stage = method is Worker.run and args[0].phase == "train"
            is_meant = is_stage and (name != "ppo_policy" or args[0].stage.trains) and not died.is_set()
            if is_meant and (name, args[0].episode) == (other, other_episode):
                self._threads[worker_group].submit(died.wait, WAIT_S)  # so that its call is still open at the death
                other_began.set()
            if is_meant and (name, args[0].episode) == (model, episode):
                assert other_began.wait(WAIT_S), "the two never worked at once"
                (gone := Future()).set_exception(OSError("killed by the test"))
                died.set()
                return Call(worker_group, rank, name, gone)
            return super().submit(worker_group, rank, lane, method, name, *args)

    return Losing


@pytest.mark.parametrize("way", ["ahead", pytest.param("all", marks=pytest.mark.slow)])
@pytest.mark.parametrize("episode", [pytest.param(1, marks=pytest.mark.slow), 4])
@pytest.mark.parametrize("lost", ["generator", "trainer"])
def test_one_side_is_lost_while_the_other_works(tmp_path, unbroken, warned, way, episode, lost):
    sides = [("policy", episode + 1), ("ppo_policy", episode)]
    dying, working = sides if lost == "generator" else sides[::-1]
    directory = run(tmp_path, *SMALL, *WAYS[way], workers_class=losing(*dying, *working))
    assert warned().count("Restarting what was lost") == 1
    assert outcome_of(directory) == outcome_of(unbroken(way))
    assert computed_twice(directory) == []


@pytest.mark.parametrize("way", ["all", *(pytest.param(way, marks=pytest.mark.slow) for way in list(WAYS)[:3])])
def test_a_run_that_is_made_longer_and_a_fork_equal_a_straight_run(tmp_path, unbroken, way):
    run(tmp_path / "longer", *SMALL, *WAYS[way], "runtime.num_episode=2")
    assert outcome_of(resume(tmp_path / "longer", "runtime.num_episode=4")) == outcome_of(unbroken(way))
    assert outcome_of(fork(unbroken(way).path, tmp_path / "fork", 2)) == outcome_of(unbroken(way))


@pytest.mark.long
def test_two_ahead_resumes_from_each_episode(tmp_path):
    settings = [*SMALL, *WAYS["all"], "runtime.max_staleness=2", "runtime.num_episode=5"]
    expected = outcome_of(run(tmp_path / "unbroken", *settings))
    for episode in range(1, 6):
        with pytest.raises(Interrupted):
            run(tmp_path / str(episode), *settings, before_step=stop_at(episode, "policy_update"))
        assert outcome_of(resume(tmp_path / str(episode))) == expected


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["journal/000003/*result*", "journal/000004/*result*", "checkpoints/*2/pending*/*"])
def test_a_damaged_rollout_is_made_again(tmp_path, unbroken, warned, victim):
    with pytest.raises(Interrupted):
        run(tmp_path, *SMALL, *WAYS["all"], before_step=stop_at(4, "policy_update"))
    flip_a_byte(next(tmp_path.glob(victim)))
    assert outcome_of(resume(tmp_path)) == outcome_of(unbroken("all"))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["instalments", "all"])
def test_a_fork_that_begins_or_ends_rounds_takes_up_the_stream(tmp_path, unbroken, way):
    plain = run(tmp_path / "plain", *SMALL, "runtime.num_episode=2", *WAYS[way][1:2] * (way == "all"))
    own = [setting for setting in WAYS[way] if "filter" not in setting]
    begun = fork(plain.path, tmp_path / "begun", 2, *own, "runtime.num_episode=4")
    groups = [sample["group_id"] for sample in trained_samples(begun)[12:]]
    assert (len(set(groups)), min(groups)) == (6, 6)
    assert begun.metrics.read()[2]["staleness"] == 0

    off = ["runtime.max_staleness=0", "runtime.refill=false", "sampling.tokens_per_round=null"]
    ended = fork(unbroken(way).path, tmp_path / "ended", 2, *off)
    assert ["rounds" in row for row in ended.metrics.read()] == [True, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("ahead", [[], AHEAD], ids=["partial rollouts", "and running ahead"])
def test_forks_that_cannot_use_the_waiting_samples_train_on_each_prompt_once(tmp_path, ahead):
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(f'{{"prompt": "Row {row:02d}"}}\n' for row in range(60)))
    settings = [one for one in SMALL if not one.startswith("data.")]
    settings += [*ahead, f"runtime.data_path={data}", "data.shuffle=false", "sampling.tokens_per_round=4"]
    settings += ["sampling.max_new_tokens=40", "runtime.sample_per_episode=12"]
    parent = run(tmp_path / "parent", *settings, "runtime.num_episode=2")
    first = fork(parent.path, tmp_path / "first", 2, "sampling.tokens_per_round=5", "runtime.num_episode=3")
    off = ["runtime.max_staleness=0", "sampling.tokens_per_round=null"]
    fork(first.path, tmp_path / "second", 3, *off, "runtime.num_episode=4")
    second = resume(tmp_path / "second", "runtime.num_episode=7")
    prompts = [sample["prompt"] for sample in trained_samples(second)][::2]
    assert sorted(prompts[:12]) != sorted(prompts)[:12]  # some long responses were overtaken
    assert sorted(prompts) == [f"Row {row:02d}" for row in range(42)]


@pytest.mark.slow
def test_a_new_reward_scores_the_groups_that_wait_and_new_sampling_waits_for_them(tmp_path, unbroken):
    with pytest.raises(Interrupted):
        run(tmp_path, *SMALL, *WAYS["all"], before_step=stop_at(3, "advantage"))
    changes = ["models.reward.function=length", "models.reward.call.args.target=500", "models.reward.num_cpu=1"]
    directory = resume(tmp_path, *changes, "sampling.temperature=0.5", "runtime.num_episode=5")
    before, after = trained_samples(unbroken("all")), trained_samples(directory)
    assert after[:12] == before[:12]
    assert [one["response_ids"] for one in after[12:18]] == [one["response_ids"] for one in before[12:18]]
    assert all(one["score"] < -0.9 for one in after[12:]), [one["score"] for one in after]
    waited = {key: change.episode for change in directory.metadata().changes for key in change.settings}
    assert (waited["models.reward.function"], waited["sampling.temperature"] > 3) == (3, True)


@stage(reads=["response_ids"], writes=["score"])
def count_on(batch, context):
    """A sample's score is how many the stage had seen before it."""
    before = context.state.get("seen", 0)
    context.state["seen"] = before + len(batch)
    return {"score": np.arange(before, before + len(batch), dtype=np.float32)}


def test_a_stages_state_passes_into_rounds_and_out_of_them(tmp_path):
    counting = ["~workflow.stages.reward", f"+workflow.stages.count.op={__name__}:count_on", "runtime.num_episode=1"]
    run(tmp_path / "plain", *SMALL, *counting, "runtime.eval_episode_interval=0")
    fork(tmp_path / "plain", tmp_path / "rounds", 1, "runtime.refill=true", "runtime.num_episode=2")
    last = fork(tmp_path / "rounds", tmp_path / "plain again", 2, "runtime.refill=false", "runtime.num_episode=3")
    assert [sample["score"] for sample in trained_samples(last)] == list(range(18))


@pytest.mark.slow
@pytest.mark.parametrize("change", ["algorithm.kl_coef=0.5", "runtime.num_training_epoch=2"])
def test_a_change_that_no_score_depends_on_scores_nothing_again(tmp_path, change):
    run(tmp_path, *SMALL, *WAYS["all"], "runtime.num_episode=2")
    steps = resume(tmp_path, "runtime.num_episode=3", change).steps.read()
    assert all(step.get("round") for step in steps if step["stage"] == "reward" and step["phase"] == "train")
