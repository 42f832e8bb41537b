import errno
import os
import subprocess
import sys

import numpy as np
import pytest

from conf.errors import Refusal
from flows.process.errors import RunFailed
from flows.store.directory import RunDirectory
from flows.store.journal import Journal, Round
from stages import Batch, Ragged, stage
from stages.ops.call import Outcome
from tests.support.in_process import Interrupted, resume, run, stop_at
from tests.support.results import outcome_of

QUICK = [
    "runtime.sample_per_episode=4",
    "runtime.train_global_batch_size=4",
    "sampling.max_new_tokens=3",
    "runtime.offload=never",
]


@stage()
def scripted_evaluation(batch, context):
    context.log("reward_mean", [0, 1, 9, 2, 3, 9, 4, 5, 6][context.episode])


def test_a_record_comes_back_as_it_was_written(tmp_path):
    columns = {
        "tokens": Ragged.from_rows([[1, 2], []], np.int32),
        "score": np.array([np.nan, 1], np.float32),
        "text/with slash": ("\ud800\u2028", [{"role": "user"}]),
    }
    journal = Journal(tmp_path)
    journal.write(
        Round("train", 3), "a", np.array([4, 7]), Outcome(Batch(columns), {"m": (0.1, None)}, ["w"], {"k": 0.1})
    )
    (record,) = journal.read(Round("train", 3), "a")
    assert journal.read(Round("train", 3, 1), "a") == journal.read(Round("eval", 3), "a") == []
    batch = record.outcome.batch
    assert (record.rows.tolist(), batch["tokens"].tolist(), batch["tokens"].values.dtype) == (
        [4, 7],
        [[1, 2], []],
        np.int32,
    )
    assert batch["score"].tobytes() == columns["score"].tobytes()
    assert batch["text/with slash"] == columns["text/with slash"]
    assert (record.outcome.metrics, record.outcome.state) == ({"m": (0.1, None)}, {"k": 0.1})


@pytest.mark.slow
def test_retention_counts_what_is_on_disk(tmp_path):
    """A resumed run must not forget the checkpoints, or the best evaluation, of the attempts before it."""
    settings = [*QUICK, "runtime.num_episode=8", "runtime.save_episode_interval=1", "runtime.eval_episode_interval=1"]
    settings.append(f"+workflow.eval.judge.op={__name__}:scripted_evaluation")
    for episode in (3, 5, 7):
        with pytest.raises(Interrupted):
            run(tmp_path, *settings, before_step=stop_at(episode, "reward"))
    directory = resume(tmp_path)
    assert [manifest.episode for manifest in directory.checkpoints.manifests()] == [2, 7, 8]
    assert directory.journal.episodes() == [8]
    resume(tmp_path, "runtime.keep_best=false", "runtime.num_episode=9", "runtime.eval_episode_interval=0")
    assert sorted(folder.name for folder in directory.checkpoints.folder.iterdir()) == [
        "episode-000008",
        "episode-000009",
    ]


@pytest.mark.slow
def test_a_full_disk_at_any_write_of_a_save_damages_nothing(tmp_path, monkeypatch):
    """A save that fails halfway must not cost the last whole checkpoint, even where only one is kept."""
    settings = [*QUICK, "runtime.num_episode=2", "runtime.save_episode_interval=1", "runtime.keep_checkpoints=1"]
    settings.append("runtime.eval_episode_interval=0")
    expected, real_fsync, failed = outcome_of(run(tmp_path / "whole", *settings)), os.fsync, set()

    def fsync(descriptor):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        name = path.partition(".partial")[2]
        if "episode-000002" in path and name not in failed and len(failed) == len(messages):
            failed.add(name)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    directory, messages = RunDirectory(tmp_path / "full"), []
    while not directory.export.exists():
        try:
            run(directory.path, *settings)
        except RunFailed as failure:
            messages.append(str(failure))
            assert directory.checkpoints.newest_whole().episode == 1
            assert [folder.name for folder in directory.checkpoints.folder.iterdir()] == ["episode-000001"]
    assert len(messages) == len(failed) >= 6
    assert all("disk is full" in message and "flows.resume" in message for message in messages)
    assert outcome_of(directory) == expected


@pytest.mark.slow
def test_the_lock_keeps_a_second_run_out_until_its_owner_dies(tmp_path):
    script = (
        "import sys; from flows.store.directory import RunDirectory\n"
        "with RunDirectory(sys.argv[1]).locked(): print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        owner.stdout.readline()
        with pytest.raises(Refusal, match=f"in use by process {owner.pid}"):
            run(tmp_path)
        owner.kill()
    assert run(tmp_path, *QUICK, "runtime.num_episode=1").export.is_dir()


@pytest.mark.parametrize("name", ["config.yaml", "code", "report.html"])
def test_a_folder_of_something_else_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(Refusal, match="would overwrite"):
        run(tmp_path)
    with pytest.raises(Refusal, match="not a run directory"):
        resume(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("{}")
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(Refusal, match="format 99"):
        resume(tmp_path)
