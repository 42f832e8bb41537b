"""Real runs that collapse: what they say, what they keep, and how they go back."""

import json
import re
import shutil

import pytest

from conf.errors import Refusal
from conf.schema.health import SIGNS
from flows.health.findings import read_findings, standing_collapse
from flows.process.errors import Collapsed, RunFailed
from flows.report.terminal import summary
from flows.store.directory import RunDirectory
from tests.support.in_process import Interrupted, fork, resume, run, stop_at
from tests.support.kills import EVERY, states_left_by_a_kill
from tests.support.results import outcome_of

RATE = "models.ppo_policy.optimizer.lr"
SOUND = ["workflow=reinforce_pp", "sampling.max_new_tokens=24", "sampling.ignore_eos=true", "runtime.offload=never"]
SOUND += ["runtime.eval_data_path=null", "runtime.save_episode_interval=2", f"{RATE}=1e-4"]
# At this rate the first update ruins the policy by a wide margin, and a rollback's rate is as safe as the first.
RUIN, ROLLBACK = [f"{RATE}=1.0", "runtime.num_episode=9"], ["health.on_collapse=rollback", "health.lr_factor=1e-4"]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return run(tmp_path_factory.mktemp("sound"), *SOUND, "runtime.num_episode=3")


def ruined(sound, folder, *settings, **options):
    """Return the sound run, with a ruinous rate from episode 4 on."""
    return resume(shutil.copytree(sound.path, folder / "run"), *RUIN, *settings, **options)


@pytest.fixture(scope="module")
def collapsed(sound, tmp_path_factory):
    return ruined(sound, tmp_path_factory.mktemp("collapsed"), "runtime.keep_checkpoints=1", "report.tensorboard=true")


@pytest.fixture(scope="module")
def rolled_back(sound, tmp_path_factory):
    return ruined(sound, tmp_path_factory.mktemp("rolled-back"), *ROLLBACK)


def test_a_sound_run_says_nothing(sound):
    assert read_findings(sound) == []
    assert summary(sound).splitlines()[-1].startswith("Exported model")


def test_a_run_that_ends_collapsed_says_so_last_and_keeps_a_checkpoint_from_before(collapsed):
    lines = [json.loads(line) for line in (collapsed.path / "health.jsonl").read_text().splitlines()]
    (line,) = [line for line in lines if (line["sign"], line["severity"]) == ("kl_runaway", "collapse")]
    assert (line["episode"], line["onset"], set(line["sample"])) == (6, 4, {"prompt", "response"})
    assert f"{RATE}=0.25" in line["message"]
    assert re.match(r"The run ended collapsed \(\w+, since episode 4\)", summary(collapsed).splitlines()[-1])
    assert [one.episode for one in collapsed.checkpoints.manifests()] == [3, 9]


def test_on_a_full_disk_the_sound_checkpoint_takes_the_place_of_the_second_newest(sound, tmp_path, monkeypatch):
    def kept(folder):
        return [one.episode for one in ruined(sound, folder, "plan.require_fit=false").checkpoints.manifests()]

    assert kept(tmp_path / "roomy") == [3, 8, 9]
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    assert kept(tmp_path / "full") == [3, 9]


def test_tensorboard_gets_the_findings(collapsed):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(collapsed.path / "tensorboard")).Reload()
    assert "health/kl_runaway" in events.PluginTagToContent("text")
    assert b"    Collapse at episode 6" in events.Tensors("health/kl_runaway")[-1].tensor_proto.string_val[0]


def test_stop_ends_at_the_collapse_until_the_user_answers_it(sound, rolled_back, tmp_path):
    with pytest.raises(Collapsed, match=r"(?s)Collapse at episode 6.*flows.fork \S+ NEW_DIR --episode 3 "):
        ruined(sound, tmp_path, "health.on_collapse=stop")
    stopped = RunDirectory(tmp_path / "run")
    with pytest.raises(Collapsed):
        resume(stopped.path)
    assert stopped.finished_episodes() == 6
    answered = resume(shutil.copytree(stopped.path, tmp_path / "answered"), f"{RATE}=1e-9", "runtime.num_episode=7")
    assert answered.finished_episodes() == 7
    assert outcome_of(resume(stopped.path, *ROLLBACK)) == outcome_of(rolled_back)


def test_a_rollback_ends_as_a_run_that_had_the_lower_rate_from_the_onset(rolled_back, tmp_path):
    assert outcome_of(rolled_back) == outcome_of(run(tmp_path, *SOUND, "runtime.num_episode=9"))
    assert standing_collapse(rolled_back) is None
    action = f"Rolled back from episode 6 to episode 3, with {RATE}: 1.0 -> 0.0001."
    assert {finding.action for finding in read_findings(rolled_back)} == {action}
    assert action in summary(rolled_back)
    assert [(change.episode, change.settings[RATE]) for change in rolled_back.metadata().changes] == [
        (4, [1e-4, 1.0]),
        (4, [1.0, 1e-4]),
    ]
    (undone,) = rolled_back.path.glob("superseded-*")
    assert len((undone / "metrics.jsonl").read_text().splitlines()) == 6
    assert (undone / "samples" / "train-000006.jsonl").is_file()


def test_a_finished_run_can_be_rolled_back_and_a_fork_leaves_out_what_was_undone(collapsed, rolled_back, tmp_path):
    later = resume(shutil.copytree(collapsed.path, tmp_path / "run"), *ROLLBACK)
    assert outcome_of(later) == outcome_of(rolled_back)
    assert read_findings(fork(later.path, tmp_path / "sound", 9)) == []
    assert standing_collapse(fork(collapsed.path, tmp_path / "unsound", 9))


def test_rollbacks_are_bounded_and_the_first_command_still_resumes(tmp_path):
    command = [*SOUND, f"{RATE}=1.0", "runtime.num_episode=4", "health.on_collapse=rollback", "health.lr_factor=0.5"]
    with pytest.raises(Collapsed, match="after 2 rollbacks"):
        run(tmp_path, *command, "health.max_rollbacks=2")
    ended = run(tmp_path, *command[:-1], "health.lr_factor=1e-4")
    assert [(one.to, one.rates[RATE][1]) for one in ended.metadata().rollbacks] == [(0, 0.5), (0, 0.25), (0, 2.5e-5)]
    assert {row["policy_lr"] for row in ended.metrics.read()} == {2.5e-5}


@pytest.mark.parametrize(
    "feature",
    [
        ["workflow=ppo", "models.ppo_value.optimizer.lr=1e-4"],
        ["runtime.max_staleness=1", "runtime.colocation=[]", "sampling.tokens_per_round=16"],
    ],
    ids=["critic", "rounds"],
)
def test_a_rollback_between_checkpoints_replays_to_the_onset(feature, tmp_path):
    settings = [*SOUND, *feature, "runtime.num_episode=12", "runtime.keep_checkpoints=1"]
    with pytest.raises(Interrupted):
        run(tmp_path / "run", *settings, before_step=stop_at(6, "policy_update"))
    ended = resume(tmp_path / "run", f"{RATE}=1.0", *ROLLBACK)
    (rollback,) = ended.metadata().rollbacks
    assert 2 < rollback.to < 6
    lowered = [f"{key}={after}" for key, (_, after) in rollback.rates.items()]
    with pytest.raises(Interrupted):
        run(tmp_path / "steered", *settings, before_step=stop_at(rollback.to + 1, "policy_update"))
    assert outcome_of(ended) == outcome_of(resume(tmp_path / "steered", *lowered))


@pytest.mark.parametrize("every", EVERY)
def test_a_run_that_is_killed_anywhere_around_a_rollback_ends_the_same(
    sound, rolled_back, tmp_path, monkeypatch, every
):
    with pytest.raises(Interrupted):
        ruined(sound, tmp_path, *ROLLBACK, before_step=stop_at(6, "policy_update"))
    folder = tmp_path / "run"

    def once_rolled_back(schedule, step):
        if schedule.resources.directory.metadata().rollbacks:
            stop_at(5, "reward")(schedule, step)

    with states_left_by_a_kill(folder, tmp_path, monkeypatch) as kills, monkeypatch.context() as patch:
        patch.setattr(shutil, "move", kills.around(shutil.move))
        with pytest.raises(Interrupted):
            resume(folder, before_step=once_rolled_back)
    states = kills.distinct()
    assert len(states) > 25
    for state in states[::every]:
        ended = resume(state)
        assert outcome_of(ended) == outcome_of(rolled_back), state
        assert ended.metadata().changes == rolled_back.metadata().changes, state
        assert standing_collapse(ended) is None


def test_weights_that_are_not_finite_stop_the_run_or_are_rolled_back(sound, rolled_back, tmp_path):
    with pytest.raises(RunFailed, match="finite"):
        ruined(sound, tmp_path, f"{RATE}=1e30")
    (finding,) = read_findings(RunDirectory(tmp_path / "run"))
    assert (finding.sign, finding.severity, finding.onset) == ("not_finite", "collapse", 4)
    assert outcome_of(resume(tmp_path / "run", *ROLLBACK, "health.lr_factor=1e-34")) == outcome_of(rolled_back)


def test_a_rollback_does_not_undo_sound_episodes_back_to_the_start(sound, tmp_path):
    """With every sign ignored, pruning has spared nothing."""
    pruned = ruined(sound, tmp_path, f"health.ignore=[{','.join(SIGNS)}]", "runtime.keep_checkpoints=1")
    before = outcome_of(pruned)
    with pytest.raises(Collapsed, match="no checkpoint is from before episode 4"):
        resume(pruned.path, *ROLLBACK, "health.ignore=[]", "runtime.num_episode=10")
    assert (outcome_of(pruned), pruned.metadata().rollbacks) == (before, [])


def test_a_collapse_that_a_fork_has_inherited_cannot_be_rolled_back(collapsed, tmp_path):
    with pytest.raises(Collapsed, match="Fork its parent at an earlier episode"):
        fork(collapsed.path, tmp_path, 9, *ROLLBACK, "runtime.num_episode=10")


def test_settings_of_a_rollback_are_refused_without_one(tmp_path):
    with pytest.raises(Refusal, match=r"health\.max_rollbacks has no effect"):
        run(tmp_path, "health.max_rollbacks=1")


def test_a_damaged_health_file_costs_only_its_lines(collapsed, tmp_path):
    copy = RunDirectory(shutil.copytree(collapsed.path, tmp_path / "run"))
    copy.health.path.write_bytes(b'\0\0\n{"episode": "x"}\n' + copy.health.path.read_bytes() + b'{"epi')
    assert read_findings(copy) == read_findings(collapsed)
