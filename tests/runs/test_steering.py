"""A resume that changes course: from which episode, what is replayed, what is kept, and what is refused."""

import shutil

import pytest

from conf.errors import Refusal
from flows.launch.exporting import export_run
from flows.process.errors import RunFailed
from flows.report.terminal import summary
from flows.runtime.schedule_run import InForce
from flows.store.directory import RunDirectory
from flows.store.metadata import RunChange
from flows.store.samples import read_samples
from stages.user_code import forget_imported_files
from tests.support.in_process import Interrupted, resume, run, stop_at, tiny
from tests.support.kills import EVERY, states_left_by_a_kill
from tests.support.results import computed_twice, metrics_of, outcome_of, responses

# No checkpoint before the last episode, so a resume replays all that came before it.
UNSAVED = [
    *("workflow=grpo", "workflow.samples_per_prompt=2", "runtime.sample_per_episode=4", "runtime.chunk_size=2"),
    *("runtime.train_global_batch_size=2", "sampling.max_new_tokens=4", "data.eval_limit=2", "runtime.num_episode=4"),
    *("runtime.save_episode_interval=9", "runtime.keep_best=false", "runtime.offload=never"),
]
LR_AND_KL = ["models.ppo_policy.optimizer.lr=3e-3", "algorithm.kl_coef=0.5"]
LENGTH = "def score(prompt, response, row):\n    return {} + len(response) / 100\n"


def stopped(folder, episode, step, *settings, name="train"):
    with pytest.raises(Interrupted):
        run(folder, *UNSAVED, *settings, before_step=stop_at(episode, step, name))
    return folder


@pytest.fixture(scope="module")
def after_two(tmp_path_factory):
    return stopped(tmp_path_factory.mktemp("after_two"), 3, "generation")


@pytest.fixture(scope="module")
def unchanged(after_two, tmp_path_factory):
    return resume(copy(after_two, tmp_path_factory.mktemp("unchanged")))


@pytest.fixture(scope="module")
def steered(after_two, tmp_path_factory):
    return resume(copy(after_two, tmp_path_factory.mktemp("steered")), *LR_AND_KL)


@pytest.fixture
def reward_file(tmp_path):
    (tmp_path / "mine").mkdir()
    (file := tmp_path / "mine" / "rw.py").write_text(LENGTH.format(0))
    return file


def copy(folder, parent, name="run"):
    return shutil.copytree(folder, parent / name)


def column(directory, name):
    return [row.get(name) for row in directory.metrics.read()]


def test_a_change_holds_from_the_first_new_episode_and_the_replay_has_the_old_settings(steered, unchanged):
    assert column(steered, "policy_lr") == [1e-3, 1e-3, 3e-3, 3e-3]
    assert column(steered, "kl_coef") == pytest.approx([0.04, 0.04, 0.5, 0.5])
    assert responses(steered, 3) == responses(unchanged, 3)
    assert column(steered, "kl")[2] == column(unchanged, "kl")[2]  # which the replayed weights decide
    assert outcome_of(steered)["export"] != outcome_of(unchanged)["export"]
    (change,) = steered.metadata().changes
    assert change.episode == 3
    assert change.describe() == "models.ppo_policy.optimizer.lr: 0.001 -> 0.003; algorithm.kl_coef: 0.04 -> 0.5"


@pytest.mark.parametrize(
    ("change", "before"),
    [
        ("models.ppo_policy.optimizer={betas:[0.5,0.6],eps:0.1,weight_decay:0.3,clip_grad:0.001}", "policy_lr"),
        ("algorithm.kl_coef=0", "kl"),
        ("runtime.num_training_epoch=2", "kl"),
    ],
)
@pytest.mark.parametrize("zero_stage", [0, pytest.param(2, marks=pytest.mark.long)])
def test_a_replay_gives_the_weights_that_a_checkpoint_would(tmp_path, change, before, zero_stage):
    settings = [f"models.ppo_policy.zero_stage={zero_stage}", "runtime.num_episode=2"]
    saved = run(tmp_path / "saved", *UNSAVED, *settings, "runtime.num_episode=1")
    replayed = resume(stopped(tmp_path / "replayed", 2, "generation", *settings), change)
    assert column(replayed, before)[0] is not None
    assert outcome_of(replayed)["export"] == outcome_of(resume(saved.path, change, "runtime.num_episode=2"))["export"]
    assert outcome_of(replayed)["export"] != outcome_of(run(tmp_path / "same", *UNSAVED, *settings))["export"]


def test_a_change_in_mid_episode_keeps_its_samples_and_equals_one_at_its_start(tmp_path, steered, warned):
    directory = resume(stopped(tmp_path, 3, "policy_update"), *LR_AND_KL)
    assert "Changed from episode 3: models.ppo_policy.optimizer.lr: 0.001 -> 0.003" in warned()
    assert outcome_of(directory) == outcome_of(steered)
    assert computed_twice(directory) == [(3, "train", None, "advantage")]
    assert len(list(tmp_path.glob("superseded-*/journal/000003/train.advantage.*"))) == 1


@pytest.mark.parametrize("every", EVERY)
def test_a_changed_run_that_is_killed_anywhere_equals_one_that_never_was(
    every, after_two, steered, tmp_path, monkeypatch
):
    folder = copy(after_two, tmp_path)
    with states_left_by_a_kill(folder, tmp_path, monkeypatch) as kills:
        resume(folder, *LR_AND_KL, before_step=kills.freeze)
    assert len(kills.distinct()) > 30
    for killed in kills.distinct()[::every]:
        is_stored = RunDirectory(killed).metadata().changes
        directory = resume(killed, *([] if is_stored else LR_AND_KL))
        assert outcome_of(directory) == outcome_of(steered), killed
        assert directory.metadata().changes == steered.metadata().changes, killed
        assert computed_twice(directory) == [], killed


def test_the_same_overrides_again_are_no_second_change(after_two, steered, tmp_path):
    folder = copy(after_two, tmp_path)
    with pytest.raises(Interrupted):
        resume(folder, *LR_AND_KL, before_step=stop_at(4, "reward"))
    directory = resume(folder, *LR_AND_KL)
    assert (outcome_of(directory), directory.metadata().changes) == (outcome_of(steered), steered.metadata().changes)


def test_a_kl_that_was_off_brings_in_the_reference(tmp_path):
    directory = resume(stopped(tmp_path, 3, "generation", "algorithm.kl_coef=0"), "algorithm.kl_coef=0.1")
    assert [bool(kl) for kl in column(directory, "kl")] == [False, False, True, True]
    assert computed_twice(directory) == []


def test_a_decay_still_ends_with_the_run_after_a_new_batch_size(tmp_path):
    folder = stopped(tmp_path, 3, "generation", "models.ppo_policy.optimizer.schedule=linear")
    rates = column(resume(folder, "runtime.train_global_batch_size=4"), "policy_lr")
    assert rates == pytest.approx(
        [15 / 16 * 1e-3, 11 / 16 * 1e-3, 1e-3 / 2, 1e-3 / 4]
    )  # two steps an episode, then one


def test_an_overlong_buffer_waits_for_the_length_that_it_counts_from(tmp_path):
    folder = stopped(tmp_path, 1, "policy_update", "sampling.ignore_eos=true", "runtime.num_episode=2")
    directory = resume(folder, "sampling.max_new_tokens=8", "algorithm.overlong_buffer=6")
    assert column(directory, "overlong_penalty") == [None, 1]


def test_a_warm_up_of_the_critic_counts_from_the_first_episode(tmp_path, warned):
    folder = stopped(tmp_path, 2, "generation", "workflow=ppo", "runtime.eval_data_path=null", "runtime.num_episode=2")
    with pytest.raises(Refusal, match=r"counts from episode 1.*set it to 2"):
        resume(folder, "algorithm.critic_warmup_episodes=1")
    assert column(resume(folder, "algorithm.critic_warmup_episodes=2"), "policy_steps") == [2, 0]
    assert "ends within algorithm.critic_warmup_episodes=2" in warned()


def test_an_edit_of_a_module_that_the_reward_imports_scores_the_open_episode_again(tmp_path, reward_file):
    (helper := reward_file.with_name("bonuses.py")).write_text("BONUS = 0\n")
    reward_file.write_text(f"import bonuses\n{reward_file.read_text()}")
    folder = stopped(tmp_path / "run", 1, "policy_update", f"models.reward.function={reward_file}:score")
    helper.write_text("BONUS = 1\n")
    directory = resume(folder, "runtime.num_episode=1")
    assert (1, "train", None, "reward") in computed_twice(directory)
    assert (1, "train", None, "generation") not in computed_twice(directory)


def test_a_new_kl_weight_replaces_the_adapted_one(tmp_path):
    folder = stopped(tmp_path, 3, "generation", "algorithm.kl_target=0.01", "algorithm.kl_horizon=10")
    first, second, third, fourth = column(resume(folder, "algorithm.kl_coef=0.5"), "kl_coef")
    assert first != second
    assert third == pytest.approx(0.5) != fourth


@pytest.mark.parametrize(("step", "first"), [("generation", 3), ("reward", 4)])
def test_new_sampling_waits_for_an_episode_whose_samples_are_there(tmp_path, step, first):
    folder = stopped(tmp_path, 3, step, "sampling.ignore_eos=true", "runtime.offload=always")
    directory = resume(folder, "sampling.max_new_tokens=6", "sampling.temperature=0.5")
    assert [len(responses(directory, episode)[0]) for episode in (1, 2, 3, 4)] == [4] * (first - 1) + [6] * (5 - first)
    assert max(column(directory, "logprob_gap")) < 1e-4  # each update had its own episode's temperature
    assert [change.episode for change in directory.metadata().changes] == [first]
    assert computed_twice(directory) == []


def test_rewards_are_replaced_and_added_and_earlier_ones_are_not_asked_again(
    after_two, unchanged, tmp_path, reward_file
):
    folder = copy(after_two, tmp_path)
    reward_file.write_text(LENGTH.format(100))
    with pytest.raises(Interrupted):
        resume(folder, f"models.reward.function={reward_file}:score", before_step=stop_at(4, "policy_update"))
    second = [f"+models.bonus.function={reward_file}:score", "+algorithm.rewards={reward:1,bonus:2}"]
    directory = resume(folder, *second)
    assert metrics_of(directory)[:2] == metrics_of(unchanged)[:2]
    assert [round(mean, -1) for mean in column(directory, "reward_mean")[2:]] == [100, 300]
    assert responses(directory, 3) == responses(unchanged, 3)
    assert [change.episode for change in directory.metadata().changes] == [3, 4]


def test_a_lost_record_of_a_replaced_reward_is_not_computed_by_the_new_one(after_two, tmp_path, reward_file):
    folder = copy(after_two, tmp_path)
    next(folder.glob("journal/000002/train.reward.*")).unlink()
    with pytest.raises(RunFailed, match="stage 'reward' of episode 2"):
        resume(folder, f"models.reward.function={reward_file}:score")


def test_an_edited_reward_is_announced_and_scores_the_whole_open_episode(tmp_path, reward_file, warned):
    folder = stopped(tmp_path / "run", 2, "policy_update", f"models.reward.function={reward_file}:score")
    reward_file.write_text(LENGTH.format(100))
    directory = resume(folder)
    assert f"Changed from episode 2: {reward_file} was edited" in warned()
    assert [round(mean, -1) for mean in column(directory, "reward_mean")] == [0, 100, 100, 100]
    assert [(change.episode, change.notes) for change in directory.metadata().changes] == [
        (2, [f"{reward_file} was edited"])
    ]


def test_the_best_checkpoint_is_chosen_anew_on_a_new_scale_and_the_old_best_stays(tmp_path, reward_file):
    (lower := reward_file.with_name("lower.py")).write_text(LENGTH.format(-100))
    settings = ["runtime.keep_best=true", "runtime.keep_checkpoints=1", "runtime.eval_episode_interval=1"]
    first = run(tmp_path / "run", *UNSAVED, *settings, f"models.reward.function={reward_file}:score")
    old_best = first.checkpoints.best().episode
    directory = resume(first.path, f"models.reward.function={lower}:score", "runtime.num_episode=6")
    assert directory.checkpoints.best().episode in (5, 6)
    assert directory.checkpoints.why_not_the_best() == ""
    assert directory.checkpoints.has(old_best)


def test_other_held_out_rows_replace_an_evaluation_that_was_under_way(tmp_path, warned):
    folder = stopped(tmp_path / "run", 4, "reward", "runtime.offload=always", name="eval")
    (other := tmp_path / "other.jsonl").write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    with pytest.raises(Refusal, match=r"eval_data_path has changed(?s:.*)flows\.resume"):
        run(folder, *UNSAVED, f"runtime.eval_data_path={other}")
    directory = resume(folder, f"runtime.eval_data_path={other}")
    assert "runtime.eval_data_path holds other rows" in warned()
    assert {sample["prompt"] for sample in read_samples(directory.path, "eval", 4)} == {"one", "two"}
    assert (4, "eval", None, "generation") in computed_twice(directory)
    assert "before:" not in summary(directory)  # those were responses to other prompts
    assert "Before: not comparable" in summary(directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("models.policy.optimizer.lr=1", r"'policy' is not trained.*models\.ppo_policy\.optimizer\.lr"),
        ("models.ppo_policy.lora.rank=2", r"lora\.rank: 0 -> 2\n.*start a new run"),
        ("models.policy.path=random:gpt2", r"models\.policy\.path"),
        ("models.reference.path=random:gpt2", r"models\.reference\.path.*\n.*flows\.fork"),
        ("data.shuffle=false", r"data\.shuffle.*\n.*flows\.fork"),
        ("runtime.data_path=builtin:tiny_eval", r"data_path has changed(?s:.*)flows\.fork"),
        ("runtime.fork_episode=1", r"fork_episode"),
    ],
)
def test_what_a_resume_cannot_change_is_refused_by_name_and_touches_nothing(after_two, change, message):
    marker = (after_two / "run.json").read_bytes()
    with pytest.raises(Refusal, match=message):
        resume(after_two, change)
    assert (after_two / "run.json").read_bytes() == marker


def test_the_first_command_with_other_settings_does_not_change_a_run_by_accident(after_two):
    with pytest.raises(Refusal, match=r"algorithm\.kl_coef: 0.04 -> 0.5\n.*flows\.resume"):
        run(after_two, *UNSAVED, *LR_AND_KL)


def test_a_change_with_no_episode_left_is_refused(unchanged):
    with pytest.raises(Refusal, match=r"kl_coef would have no effect.*Raise runtime\.num_episode"):
        resume(unchanged.path, "algorithm.kl_coef=0.5")


def test_the_copy_of_an_edited_loss_is_not_for_the_episodes_before_that_loss(tmp_path):
    config = tiny(tmp_path, "workflow=grpo")
    config.algorithm.loss = "/mine/loss.py:loss"
    changes = [
        RunChange(3, {"algorithm.loss": ["default", config.algorithm.loss]}),
        RunChange(5, notes=["/mine/loss.py was edited"], earlier_code={"algorithm.loss": "kept/loss.py:loss"}),
    ]
    losses = [InForce(config, None, changes, tmp_path).config(episode).algorithm.loss for episode in (2, 3, 4, 5)]
    assert losses == ["default", *[f"{tmp_path}/kept/loss.py:loss"] * 2, "/mine/loss.py:loss"]


def test_a_long_text_in_a_change_is_shown_on_one_short_line():
    shown = RunChange(2, {"models.reward.judge.rubric": [None, "Be kind.\n" * 1000]}).describe()
    assert shown.startswith('models.reward.judge.rubric: null -> "Be kind.\\nBe kind.')
    assert len(shown) < 300


def test_a_replay_has_the_loss_as_it_was_before_an_edit(tmp_path, reward_file):
    loss, own = reward_file.with_name("loss.py"), f"algorithm.loss={reward_file.with_name('loss.py')}:loss"
    loss.write_text("def loss(logprobs, advantages):\n    return -logprobs * advantages\n")
    saved = run(tmp_path / "saved", *UNSAVED, own, "runtime.num_episode=1")
    unsaved = stopped(tmp_path / "unsaved", 2, "generation", own, "runtime.num_episode=2")
    loss.write_text("def loss(logprobs, advantages):\n    return logprobs * advantages\n")
    # Moved, since this one process has imported the copies in their first places.
    expected = outcome_of(resume(shutil.move(saved.path, tmp_path / "a"), "runtime.num_episode=2"))["export"]
    assert outcome_of(resume(shutil.move(unsaved, tmp_path / "b")))["export"] == expected
    assert outcome_of(run(tmp_path / "edited", *UNSAVED, own, "runtime.num_episode=2"))["export"] != expected
    loss.unlink()
    forget_imported_files()
    assert export_run(tmp_path / "edited", tmp_path / "model") == 2
