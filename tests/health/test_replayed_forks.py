"""A fork at an episode that has no checkpoint, a fork or an export of a run that prunes, and the best of a bad run."""

import os
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from conf.errors import Refusal
from flows.launch import exporting, forking
from flows.launch.exporting import export_run
from flows.report.terminal import summary
from flows.store import checksums
from flows.store.directory import RunDirectory
from flows.store.rewinding import supersede_after
from flows.store.samples import read_samples
from stages.model_files.random_models import random_model
from tests.runs.test_fork import EACH_KEPT, contents, model_in
from tests.runs.test_resume import DEMANDING
from tests.support.in_process import Interrupted, fork, resume, run, stop_at
from tests.support.results import outcome_of

NONE_SAVED = ["runtime.save_episode_interval=50", "runtime.keep_best=false"]
ROUNDS = ["workflow=grpo", "runtime.max_staleness=1", "runtime.colocation=[]", "sampling.tokens_per_round=8"]


def stopped(folder, *settings):
    """Return a run that has finished 2 of its 3 episodes, and has no checkpoint."""
    with pytest.raises(Interrupted):
        run(folder, *settings, *NONE_SAVED, before_step=stop_at(3, "policy_update"))
    return RunDirectory(folder)


@pytest.fixture(scope="module")
def unsaved(tmp_path_factory):
    return stopped(tmp_path_factory.mktemp("unsaved"), *DEMANDING)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return run(tmp_path_factory.mktemp("saved"), *DEMANDING, *EACH_KEPT)


@pytest.mark.parametrize("changes", [[], ["runtime.seed=7", "runtime.sample_per_episode=8", "algorithm.kl_coef=0.5"]])
def test_a_replayed_fork_equals_one_from_a_checkpoint(unsaved, saved, tmp_path, changes):
    before = contents(unsaved.path)
    replayed = fork(unsaved.path, tmp_path / "replayed", 1, *changes)
    assert outcome_of(replayed) == outcome_of(fork(saved.path, tmp_path / "restored", 1, *changes))
    assert contents(unsaved.path) == before
    assert not (replayed.path / ".parent").exists()


def test_a_replay_reads_the_parents_data_and_the_fork_its_own(unsaved, tmp_path):
    (data := tmp_path / "new.jsonl").write_text('{"q": "new"}\n')
    settings = [f"runtime.data_path={data}", "data.prompt_key=q", "runtime.eval_data_path=null"]
    child = fork(unsaved.path, tmp_path / "fork", 2, *settings)
    assert {sample["prompt"] for sample in read_samples(child.path, "train", 3)} == {"new"}


def test_a_fork_is_refused_if_its_parent_rolls_back_meanwhile(saved, tmp_path, monkeypatch):
    parent, take_snapshot = RunDirectory(shutil.copytree(saved.path, tmp_path / "parent")), forking.take_snapshot
    monkeypatch.setattr(forking, "take_snapshot", lambda *args: (take_snapshot(*args), supersede_after(parent, 1)))
    with pytest.raises(Refusal, match="has meanwhile rolled back"):
        fork(parent.path, tmp_path / "fork", 2)
    assert not (tmp_path / "fork").exists()


def test_the_best_from_before_a_suspect_episode_outlasts_a_better_one(saved, tmp_path):
    checkpoints = RunDirectory(shutil.copytree(saved.path, tmp_path / "run")).checkpoints
    for manifest, merit in zip(checkpoints.manifests(), (2.0, 1.0, 9.0), strict=True):
        file = checkpoints.path(manifest.episode) / "manifest.json"
        content = {key: value for key, value in checksums.read_json(file).items() if key != checksums.KEY}
        checksums.write_json(file, content | {"merit": merit})
    checkpoints.retain(1, best=True, sound=2)
    assert [manifest.episode for manifest in checkpoints.manifests()] == [1, 2, 3]
    checkpoints.retain(1, best=True)
    assert [manifest.episode for manifest in checkpoints.manifests()] == [3]


def test_a_replayed_fork_has_the_samples_that_waited(tmp_path):
    parent = stopped(tmp_path / "parent", *ROUNDS)
    assert outcome_of(fork(parent.path, tmp_path / "fork", 1)) == outcome_of(resume(parent.path))


def test_a_replay_has_the_loss_that_the_parent_had(tmp_path):
    loss = tmp_path / "loss.py"
    loss.write_text("def loss(logprobs, advantages):\n    return -advantages * logprobs\n")
    parent = stopped(tmp_path / "parent", f"algorithm.loss={loss}:loss")
    expected = outcome_of(fork(parent.path, tmp_path / "before", 2, "runtime.num_episode=2"))
    loss.write_text("def loss(logprobs, advantages):\n    return advantages * logprobs\n")
    assert outcome_of(fork(parent.path, tmp_path / "after", 2, "runtime.num_episode=2")) == expected


def test_an_export_with_no_checkpoint_names_a_fork_that_makes_it(unsaved, saved, tmp_path):
    with pytest.raises(Refusal, match="NEW_DIR/export") as refusal:
        export_run(str(unsaved.path), str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()
    *_, parent, _, _, episode, setting = shlex.split(str(refusal.value).splitlines()[-1])
    made = fork(parent, tmp_path / "fork", int(episode), setting)
    export_run(str(saved.path), str(tmp_path / "out"), 2)
    assert model_in(made.export) == model_in(tmp_path / "out")


def test_an_episode_out_of_reach_is_refused_with_those_in_reach(unsaved, tmp_path):
    with pytest.raises(Refusal, match=r"keeps: none .* can also replay to 1 to 2\."):
        fork(unsaved.path, tmp_path / "fork", 3)
    assert not (tmp_path / "fork").exists()


def test_a_fork_that_fails_leaves_only_what_was_in_its_folder(saved, tmp_path):
    parent = RunDirectory(shutil.copytree(saved.path, tmp_path / "parent"))
    next(parent.checkpoints.path(2).glob("ppo_policy/*.safetensors")).write_bytes(b"damaged")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").touch()
    for name in ("new", "mine"):
        with pytest.raises(Refusal, match="does not match its checksum"):
            fork(parent.path, tmp_path / name, 2)
    assert (sorted(os.listdir(tmp_path)), os.listdir(tmp_path / "mine")) == (["mine", "parent"], ["notes.txt"])


@pytest.mark.parametrize("can_link", [True, False])
def test_pruning_does_not_reach_a_fork_or_an_export_that_has_begun(saved, tmp_path, monkeypatch, can_link):
    def then_pruning(function, parent):
        def wrapper(*args):
            function(*args)
            parent.checkpoints.remove_all()

        return wrapper

    def other_device(source, target):
        raise OSError(18, "Invalid cross-device link")

    if not can_link:
        monkeypatch.setattr(os, "link", other_device)
    first, second = (RunDirectory(shutil.copytree(saved.path, tmp_path / name)) for name in ("first", "second"))
    monkeypatch.setattr(forking, "take_snapshot", then_pruning(forking.take_snapshot, first))
    monkeypatch.setattr(exporting, "hold", then_pruning(exporting.hold, second))
    assert outcome_of(fork(first.path, tmp_path / "fork", 2)) == outcome_of(saved)
    export_run(str(second.path), str(tmp_path / "out"))
    assert contents(tmp_path / "out") == contents(saved.export)


def test_an_export_of_the_newest_takes_the_next_if_that_is_pruned_first(saved, tmp_path, monkeypatch):
    live, hold = RunDirectory(shutil.copytree(saved.path, tmp_path / "live")), exporting.hold
    newest = live.checkpoints.path(3).rename(tmp_path / "not yet saved")

    def after_the_next_save(*args):
        if newest.exists():
            newest.rename(live.checkpoints.path(3))
            live.checkpoints.retain(1, best=False)
        hold(*args)

    monkeypatch.setattr(exporting, "hold", after_the_next_save)
    assert export_run(str(live.path), str(tmp_path / "out")) == 3


def test_the_best_checkpoint_outlasts_pruning_to_one_and_a_rollback(tmp_path):
    """Saves and evaluations fall on different episodes."""
    settings = ["workflow=sft", "runtime.keep_checkpoints=1", "runtime.save_episode_interval=3"]
    with pytest.raises(Interrupted):
        run(tmp_path, *settings, "runtime.num_episode=9", before_step=stop_at(5, "policy_update"))
    ruin = ["models.policy.optimizer.lr=10"]
    assert resume(tmp_path, *ruin).checkpoints.best().episode == 4
    ended = resume(tmp_path, "health.on_collapse=rollback", "health.lr_factor=1e-4")
    assert (ended.checkpoints.best().episode, ended.checkpoints.why_not_the_best()) == (9, "")
    assert [rollback.to for rollback in ended.metadata().rollbacks] == [3]


@pytest.mark.parametrize("adapters", [[], ["models.policy.lora.rank=2"]])
def test_the_model_before_training_is_the_best_if_nothing_beats_it(tmp_path, warned, adapters):
    ruin = ["workflow=sft", "models.policy.optimizer.lr=100", "runtime.export_best=true", *adapters]
    ruined = run(tmp_path / "run", *ruin)
    assert "No checkpoint beats the model before training: eval_loss was 5.5" in warned()
    assert "No evaluation beats the model before training" in summary(ruined)
    assert export_run(str(ruined.path), str(tmp_path / "best"), "best") == 0
    first = load_file(random_model("random:llama") / "model.safetensors")
    for folder in (ruined.export, tmp_path / "best"):
        exported = AutoModelForCausalLM.from_pretrained(folder).state_dict()
        assert all(torch.equal(exported[name], tensor) for name, tensor in first.items())
    with pytest.raises(Refusal, match="No checkpoint beats the model before training"):
        fork(ruined.path, tmp_path / "fork", "best")
