"""After an edit of what gives the rewards, old and new scores never stand side by side."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from conf.errors import Refusal
from flows.store.journal import Journal
from flows.store.samples import read_samples
from tests.rollout.support import save_caller
from tests.support.in_process import Interrupted, fork, resume, run, stop_at

SMALL = [
    *("workflow=grpo", "workflow.samples_per_prompt=4", "runtime.sample_per_episode=8", "sampling.max_new_tokens=24"),
    *("runtime.offload=never", "data.eval_limit=2", "models.reward.path=null"),
]
ENVIRONMENT = """
from worth import WORTH


class Game:
    def reset(self, seed=None):
        return "Go.", {}

    def step(self, action):
        return "", WORTH, True, False, {}
"""
FROM_A_FILE = """
from pathlib import Path


def score(prompt, response, row):
    return float((Path(__file__).parent / "worth.txt").read_text())
"""


@pytest.fixture
def mine(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    files = {"game.py": ENVIRONMENT, "worth.py": "WORTH = 1\n", "scoring.py": FROM_A_FILE, "worth.txt": "1"}
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def scores(directory, phase, episode):
    return {sample["score"] for sample in read_samples(directory.path, phase, episode)}


@pytest.mark.parametrize("phase", ["train", "eval"])
def test_rollouts_from_before_an_edit_of_their_environment_are_made_again(tmp_path, mine, phase):
    write, kept = Journal.write, []

    def stop_after_one_rollout(journal, key, stage, rows, outcome):
        if (key.phase, key.episode, stage) != (phase, 1, "generation"):
            return write(journal, key, stage, rows, outcome)
        if not kept:  # only one rollout, since a fast machine puts all eight in one record
            kept.append(write(journal, key, stage, rows[:1], replace(outcome, batch=outcome.batch.select([0]))))
        raise Interrupted

    settings = [f"models.policy.path={save_caller(tmp_path / 'model')}", f"rollout.environment={mine}/game.py:Game"]
    with patch.object(Journal, "write", stop_after_one_rollout), pytest.raises(Interrupted):
        run(tmp_path / "run", *SMALL, *settings, "rollout.concurrency=1", "runtime.num_episode=1")
    assert kept[0].file.exists()
    (mine / "worth.py").write_text("WORTH = 20\n")
    assert scores(resume(tmp_path / "run"), phase, 1) == {20}


def test_an_edit_of_a_file_that_a_reward_reads_scores_anew_and_picks_the_best_anew(tmp_path, mine):
    settings = [f"models.reward.function={mine}/scoring.py:score", "runtime.eval_episode_interval=1"]
    with pytest.raises(Interrupted):
        run(tmp_path / "run", *SMALL, *settings, "runtime.num_episode=2", before_step=stop_at(2, "policy_update"))
    (mine / "worth.txt").write_text("-30")
    directory = resume(tmp_path / "run")
    assert (scores(directory, "train", 1), scores(directory, "train", 2)) == ({1}, {-30})
    assert (directory.checkpoints.best().episode, directory.checkpoints.has(1)) == (2, True)


@pytest.mark.parametrize("edited", ["worth.txt", "rows.txt"])
def test_a_finished_evaluation_is_not_passed_off_as_that_of_an_edited_reward_or_of_other_rows(tmp_path, mine, edited):
    (mine / "rows.txt").write_text("1")
    settings = ["workflow=evaluate", f"models.reward.function={mine}/scoring.py:score"]
    settings.append(f"runtime.eval_data_path={mine}/rows.txt")
    first = run(tmp_path / "run", *settings).metrics.read()
    assert run(tmp_path / "run", *settings).metrics.read() == first
    (mine / edited).write_text("2")
    with pytest.raises(Refusal, match=r"out of date(.|\n)*new runtime\.output_dir"):
        run(tmp_path / "run", *settings)


def test_a_fork_from_before_an_edit_does_not_hold_its_scores_against_the_old_ones(tmp_path, mine):
    settings = [f"models.reward.function={mine}/scoring.py:score", "runtime.eval_episode_interval=1"]
    run(tmp_path / "run", *SMALL, *settings, "runtime.num_episode=2", "runtime.save_episode_interval=1")
    (mine / "worth.txt").write_text("-30")
    resume(tmp_path / "run", "runtime.num_episode=3")
    assert fork(tmp_path / "run", tmp_path / "fork", 1, "runtime.num_episode=2").checkpoints.best().episode == 2
