"""A new run from another's checkpoint, and a checkpoint as a model's folder."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from conf.errors import Refusal
from flows.launch.exporting import export_run
from flows.process.errors import RunFailed
from flows.store.directory import RunDirectory
from flows.store.samples import read_samples
from tests.runs.test_resume import DEMANDING, flip_a_byte
from tests.support.in_process import Interrupted, fork, resume, run, stop_at
from tests.support.kills import EVERY, states_left_by_a_kill
from tests.support.results import computed_twice, metrics_of, outcome_of

EACH_KEPT = ["runtime.save_episode_interval=1", "runtime.keep_checkpoints=9"]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return run(tmp_path_factory.mktemp("parent"), *DEMANDING, *EACH_KEPT)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def model_in(folder):
    """An export less its card, which tells of the run that it came from."""
    return {name: content for name, content in contents(folder).items() if name != "README.md"}


def test_a_fork_with_no_change_equals_its_parent_and_leaves_it_alone(parent, tmp_path):
    before = contents(parent.path)
    child = fork(parent.path, tmp_path, 1)
    assert outcome_of(child) == outcome_of(parent)
    assert child.metadata().baseline == parent.metadata().baseline
    assert child.checkpoints.best() == parent.checkpoints.best()
    assert (child.metadata().changes, computed_twice(child)) == ([], [])
    assert contents(parent.path) == before


def test_a_fork_with_a_change_equals_a_resume_with_it(parent, tmp_path):
    changes = ["models.ppo_policy.optimizer.lr=3e-3", "algorithm.kl_coef=0.5"]
    with pytest.raises(Interrupted):
        run(tmp_path / "steered", *DEMANDING, *EACH_KEPT, before_step=stop_at(3, "generation"))
    steered, child = resume(tmp_path / "steered", *changes), fork(parent.path, tmp_path / "fork", 2, *changes)
    assert outcome_of(child) == outcome_of(steered) != outcome_of(parent)
    assert child.metadata().changes == steered.metadata().changes
    # From before the change, a fork has the settings of that time.
    assert outcome_of(fork(steered.path, tmp_path / "earlier", 1)) == outcome_of(parent)
    assert outcome_of(fork(steered.path, tmp_path / "at the change", 2)) == outcome_of(steered)


def test_a_fork_begins_other_data_at_its_first_row_and_outlives_its_parent(parent, tmp_path):
    (data := tmp_path / "new.jsonl").write_text("".join(f'{{"prompt": "row {number}"}}\n' for number in range(10)))
    source = shutil.copytree(parent.path, tmp_path / "parent")
    settings = [f"runtime.data_path={data}", "data.shuffle=false", "runtime.sample_per_episode=4"]
    with pytest.raises(Interrupted):
        fork(source, tmp_path / "fork", 2, *settings, "runtime.num_data_epochs=0.8", before_step=stop_at(4, "reward"))
    shutil.rmtree(source)
    child = resume(tmp_path / "fork")
    prompts = [sample["prompt"] for episode in (3, 4) for sample in read_samples(child.path, "train", episode)]
    assert prompts == [f"row {number}" for number in range(8)]
    assert metrics_of(child)[:2] == metrics_of(parent)[:2]
    assert len(metrics_of(child)) == 4
    assert "runtime.data_path holds other rows" in child.metadata().changes[0].describe()


@pytest.mark.parametrize("every", EVERY)
def test_a_fork_that_is_killed_while_it_is_made_goes_on_with_its_changes(every, parent, tmp_path, monkeypatch):
    change = "algorithm.clip_ratio=0.001"
    with states_left_by_a_kill(tmp_path / "fork", tmp_path, monkeypatch) as kills, pytest.raises(Interrupted):
        fork(parent.path, tmp_path / "fork", 2, change, before_step=stop_at(2, "load.ppo_policy", "start"))
    expected = outcome_of(fork(parent.path, tmp_path / "fork", 2, change))  # the same command again
    assert expected != outcome_of(parent)
    assert len(kills.distinct()) > 10
    for killed in kills.distinct()[::every]:
        assert outcome_of(resume(killed)) == expected, killed


@pytest.mark.parametrize(
    ("episode", "change", "message"),
    [
        (
            7,
            "runtime.num_episode=9",
            "no checkpoint of episode 7, and its journal does not lead there. The episodes that it keeps: 1, 2, 3",
        ),
        (2, "runtime.num_episode=1", "num_episode is 1"),
        (3, "algorithm.kl_coef=1", "no effect"),
        (3, "runtime.data_path=builtin:tiny_eval", "would not be trained on"),
        (1, "models.ppo_policy.lora.rank=2", r"lora\.rank"),
        (1, "runtime.output_dir=elsewhere", "output_dir"),
        (1, "runtime.data_path=nothing.jsonl", "nothing.jsonl"),
    ],
)
def test_a_refused_fork_leaves_nothing(parent, tmp_path, episode, change, message):
    with pytest.raises(Refusal, match=message):
        fork(parent.path, tmp_path / "fork", episode, change)
    assert not (tmp_path / "fork").exists()


def test_a_fork_overwrites_no_run_and_trusts_no_damaged_checkpoint(parent, tmp_path):
    source = shutil.copytree(parent.path, tmp_path / "parent")
    for taken in (source, parent.path):
        with pytest.raises(Refusal, match="holds another run"):
            fork(source, taken, 1)
    flip_a_byte(next(source.glob("checkpoints/episode-000001/ppo_value/*.safetensors")))
    with pytest.raises(Refusal, match=r"ppo_value.*checksum"):
        fork(source, tmp_path / "fork", 1)
    assert outcome_of(fork(source, tmp_path / "fork", 2, "runtime.keep_best=false")) == outcome_of(parent)


def test_a_fork_that_has_lost_its_checkpoints_does_not_start_from_the_beginning(parent, tmp_path):
    child = fork(parent.path, tmp_path, 2)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(RunFailed, match="no whole checkpoint of episode 2"):
        resume(child.path, "runtime.num_episode=4")


@pytest.mark.parametrize(
    "settings",
    [
        ["workflow=sft"],
        ["workflow=sft", "models.policy.dtype=bf16", "models.policy.lora.rank=2", "runtime.bucket_mb=0.05"],
        ["workflow=sft", "models.policy.lora.rank=2", "models.policy.lora.export=adapter"],
        pytest.param(
            ["workflow=sft", "models.policy.path=random:gpt2", "models.policy.lora.rank=2"], marks=pytest.mark.slow
        ),
        pytest.param(
            ["workflow=sft", "models.policy.dtype=bf16", "models.policy.zero_stage=3"], marks=pytest.mark.slow
        ),
        pytest.param(["workflow=reward_model"], marks=pytest.mark.slow),
        pytest.param(["workflow=ppo", "workflow.export=ppo_value"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_an_exported_checkpoint_equals_the_export_of_a_run_that_ended_there(tmp_path, settings):
    settings = [*settings, *EACH_KEPT, "runtime.eval_episode_interval=0", "models.policy.optimizer.lr=1e-2"]
    settings = [one for one in settings if "workflow=sft" in settings or "optimizer" not in one]
    ended = run(tmp_path / "ended", *settings, "runtime.num_episode=1")
    longer = run(tmp_path / "longer", *settings, "runtime.num_episode=2")
    assert export_run(longer.path, tmp_path / "first", 1) == 1
    assert export_run(longer.path, tmp_path / "newest") == 2
    assert model_in(tmp_path / "first") == model_in(ended.export) != model_in(longer.export)
    assert contents(tmp_path / "newest") == contents(longer.export)


def test_a_run_is_exported_while_it_goes_on_and_transformers_reads_it(parent, tmp_path):
    def export_now(schedule, step):
        if (schedule.name, schedule.episode, step.id) == ("train", 3, "generation"):
            schedule.loop.checkpointer.wait()
            export_run(tmp_path / "run", tmp_path / "model")

    assert outcome_of(run(tmp_path / "run", *DEMANDING, before_step=export_now)) == outcome_of(parent)
    export_run(parent.path, tmp_path / "half", 2, "policy", ["models.ppo_policy.dtype=bf16"])
    model, half = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
        load_file(tmp_path / "half/model.safetensors"),
    )
    assert all(torch.equal(model.state_dict()[name].bfloat16(), tensor) for name, tensor in half.items())


def test_an_export_is_refused_by_its_cause_and_overwrites_nothing(parent, tmp_path):
    source = RunDirectory(shutil.copytree(parent.path, tmp_path / "run"))
    flip_a_byte(next(source.path.glob("checkpoints/episode-000001/ppo_policy/*.safetensors")))
    for arguments, message in [
        ((source.export,), "already holds"),
        ((source.path / "run.json",), "is a file"),
        ((tmp_path / "out", 9), "keeps: 1, 2, 3"),
        ((tmp_path / "out", 1), "does not match its checksum"),
        ((tmp_path / "out", 2, "reward"), "trains no model 'reward'"),
        ((tmp_path / "out", 2, None, ["algorithm.kl_coef=1"]), "no effect on the export"),
        ((tmp_path / "out", 2, None, ["models.policy.dtype=bf16"]), r"takes models\.ppo_policy\.dtype"),
        ((tmp_path / "out", 2, None, [f"models.ppo_policy.path={source.export}"]), "other weights"),
    ]:
        with pytest.raises(Refusal, match=message):
            export_run(source.path, *arguments)
    assert not (tmp_path / "out").exists()
    assert contents(source.export) == contents(parent.export)
    assert export_run(source.path, tmp_path / "out", "best", "ppo_value") == source.checkpoints.best().episode


def test_a_run_of_format_1_is_forked_exported_and_changed(tmp_path):
    """The fixture was stopped in episode 2, with a checkpoint of episode 1."""
    stored = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run-format-1", tmp_path / "run")
    assert export_run(stored, tmp_path / "model") == 1
    ended = fork(stored, tmp_path / "ended", 1, "runtime.num_episode=1")
    assert model_in(tmp_path / "model") == model_in(ended.export)
    steered = resume(stored, "algorithm.kl_coef=0", "algorithm.kl_target=null")
    assert (metrics_of(steered)[0], "kl" in metrics_of(steered)[-1]) == (metrics_of(ended)[0], False)
