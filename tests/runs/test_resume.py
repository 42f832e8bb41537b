"""A run that is stopped anywhere and resumed ends as an unbroken one does, bit for bit."""

import json
import shutil
import threading
from pathlib import Path

import pytest

from conf.errors import Refusal
from flows.store.directory import RunDirectory
from stages import stage
from tests.engines.support import save_model
from tests.support.in_process import Interrupted, resume, run, stop_at
from tests.support.kills import EVERY, states_left_by_a_kill
from tests.support.results import computed_twice, outcome_of, responses

# Changing rates, three steps an episode, a KL controller, two chunks, and data that ends with episode 2.
DEMANDING = [
    *(f"models.{name}.optimizer={{schedule:cosine,warmup_steps:2}}" for name in ("ppo_policy", "ppo_value")),
    *("runtime.sample_per_episode=6", "runtime.train_global_batch_size=2", "runtime.chunk_size=3", "data.limit=12"),
    *("algorithm.kl_target=0.01", "algorithm.kl_horizon=10", "sampling.max_new_tokens=4", "data.eval_limit=2"),
    "runtime.offload=never",
]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), *DEMANDING)


def copy_of(directory, target):
    return shutil.copytree(directory.path, target / "moved run")


@pytest.mark.parametrize("every", EVERY)
def test_a_kill_at_any_step_boundary_or_write_loses_nothing(every, tmp_path, monkeypatch, unbroken):
    """Rules out a resume that loses the data's position, a schedule, a seed or a stage's state, or trusts half a write.

    Each model has its own slots, so several steps are in progress at many of those moments.
    """
    folder, together = tmp_path / "run", threading.Barrier(4, timeout=120)

    def before_step(schedule, step):
        if schedule.name == "train" and step.id in ("generation", "reference", "reward", "value"):
            together.wait()  # it breaks unless all four are in progress at once
        kills.freeze()

    with states_left_by_a_kill(folder, tmp_path, monkeypatch) as kills:
        run(folder, *DEMANDING, "runtime.keep_checkpoints=1", "runtime.colocation=[]", before_step=before_step)

    assert len(kills.moments) > 100
    expected = outcome_of(unbroken)
    assert (
        len({row["policy_lr"] for row in expected["metrics"]})
        == len({row["kl_coef"] for row in expected["metrics"]})
        == 3
    )
    for killed in kills.distinct()[::every]:
        directory = resume(killed)
        assert outcome_of(directory) == expected, killed
        assert computed_twice(directory) == [], killed


@pytest.mark.slow
def test_49_unsaved_episodes_resume_without_generating(tmp_path):
    settings = [setting for setting in DEMANDING if not setting.startswith("models.ppo_value")]
    settings += ["workflow=rloo", "workflow.samples_per_prompt=2", "runtime.train_global_batch_size=6"]
    settings += ["runtime.num_episode=50", "runtime.save_episode_interval=50", "runtime.eval_episode_interval=0"]
    with pytest.raises(Interrupted):
        run(tmp_path, *settings, before_step=stop_at(50, "generation"))
    before = len(RunDirectory(tmp_path).steps.read())
    directory = resume(tmp_path)
    generations = [step for step in directory.steps.read()[before:] if step["stage"] == "generation"]
    assert [step["source"] for step in generations] == ["journal"] * 49 + ["computed"]
    assert [row["episode"] for row in directory.metrics.read()] == list(range(1, 51))


@pytest.mark.slow
def test_the_seed_decides_the_samples_and_no_two_share_their_draws(tmp_path):
    settings = ["workflow=grpo", "runtime.num_episode=1", "sampling.max_new_tokens=16", "runtime.chunk_size=8"]
    first, second = (responses(run(tmp_path / str(seed), *settings, f"runtime.seed={seed}"), 1) for seed in (0, 1))
    assert len({tuple(ids) for ids in first + second}) == 32


@pytest.mark.slow
def test_a_lagging_sampler_resumes_with_the_weights_that_it_had(tmp_path):
    settings = [*DEMANDING, "models.policy.sync_frequency=3", "runtime.num_episode=5", "runtime.offload=always"]
    whole = run(tmp_path / "whole", *settings)
    with pytest.raises(Interrupted):
        run(tmp_path / "broken", *settings, before_step=stop_at(3, "onload.policy"))
    assert outcome_of(resume(tmp_path / "broken")) == outcome_of(whole)
    assert [row["staleness"] for row in whole.metrics.read()] == [0, 1, 2, 0, 1]


def test_safe_changes_are_accepted_in_a_moved_directory(unbroken, tmp_path):
    changes = [
        "runtime.num_episode=4",
        "runtime.colocation=[]",
        "runtime.train_micro_batch_size=1",
        "runtime.offload=always",
    ]
    directory = resume(copy_of(unbroken, tmp_path), *changes)
    assert [row["episode"] for row in directory.metrics.read()] == [1, 2, 3, 4]
    assert directory.metrics.read()[-1]["logprob_gap"] < 1e-4
    assert outcome_of(directory)["export"] != outcome_of(unbroken)["export"]


@pytest.mark.parametrize(
    "change",
    ["runtime.seed=1", "runtime.sample_per_episode=12", "models.ppo_policy.optimizer.lr=1", "runtime.num_episode=2"],
)
def test_a_change_of_meaning_is_refused_by_name_and_touches_nothing(unbroken, change):
    settings = (unbroken.path / "config.yaml").read_bytes()
    with pytest.raises(Refusal, match=change.split("=")[0]):
        resume(unbroken.path, change)
    assert (unbroken.path / "config.yaml").read_bytes() == settings


def test_a_finished_run_does_nothing(unbroken):
    steps = unbroken.steps.read()
    assert resume(unbroken.path).steps.read() == run(unbroken.path, *DEMANDING).steps.read() == steps


def test_changed_data_is_noticed_and_moved_data_is_not(tmp_path):
    data = tmp_path / "prompts.jsonl"
    data.write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    held_out = "runtime.eval_data_path=builtin:tiny_eval"
    run(tmp_path / "run", *DEMANDING, f"runtime.data_path={data}", held_out, "runtime.num_episode=1")
    moved = shutil.copy(data, tmp_path / "moved.jsonl")
    data.write_text('{"prompt": "a"}\n{"prompt": "c"}\n')
    with pytest.raises(Refusal, match=r"runtime\.data_path has changed"):
        resume(tmp_path / "run", "runtime.num_episode=2")
    assert len(resume(tmp_path / "run", "runtime.num_episode=2", f"runtime.data_path={moved}").metrics.read()) == 2


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip_a_byte, Path.unlink])
@pytest.mark.parametrize("victim", ["ppo_value/*.safetensors", "manifest.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(unbroken, tmp_path, warned, damage, victim):
    folder = copy_of(unbroken, tmp_path)
    damage(next((folder / "checkpoints" / "episode-000003").glob(victim)))
    shutil.rmtree(folder / "export")
    directory = resume(folder)
    assert "episode-000003 is damaged" in warned()
    assert "Falling back to episode-000002" in warned()
    assert outcome_of(directory) == outcome_of(unbroken)
    assert computed_twice(directory) == []


def test_a_damaged_chunk_costs_only_its_own_rows_and_a_torn_line_nothing(unbroken, tmp_path, warned):
    with pytest.raises(Interrupted):
        run(tmp_path, *DEMANDING, before_step=stop_at(2, "policy_update"))
    flip_a_byte(next((tmp_path / "journal" / "000002").glob("train.generation.000003.*")))
    for log in ("metrics.jsonl", "steps.jsonl"):
        with open(tmp_path / log, "a") as stream:
            stream.write('{"episode": 2, "rew')
    directory = resume(tmp_path)
    assert "is damaged" in warned()
    assert outcome_of(directory) == outcome_of(unbroken)
    partial = {
        step["stage"]: step["rows_from_journal"] for step in directory.steps.read() if "rows_from_journal" in step
    }
    assert partial == dict.fromkeys(["generation", "reference", "reward", "value"], 3)


def test_a_run_of_format_1_resumes(tmp_path):
    """The fixture was stopped in episode 2, with a checkpoint of episode 1. See tests/fixtures/make_run.py."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    directory = resume(shutil.copytree(fixtures / "run-format-1", tmp_path / "run"))
    expected = json.loads((fixtures / "run-format-1.expected.json").read_text())
    assert computed_twice(directory) == []
    for row, wanted in zip(directory.metrics.read(), expected, strict=True):
        assert {name: row[name] for name in wanted} == pytest.approx(wanted, abs=1e-4)


def test_a_longer_run_replays_with_the_rates_that_it_had(unbroken, tmp_path):
    with pytest.raises(Interrupted):
        run(
            tmp_path,
            *DEMANDING,
            "runtime.save_episode_interval=9",
            "runtime.keep_best=false",
            before_step=stop_at(3, "generation"),
        )
    with pytest.raises(Interrupted):
        resume(
            tmp_path, "runtime.num_episode=30", "runtime.save_episode_interval=2", before_step=stop_at(3, "generation")
        )
    assert RunDirectory(tmp_path).checkpoints.manifests()[0].files == unbroken.checkpoints.manifests()[0].files


def test_the_best_checkpoint_is_exported_and_the_run_still_goes_on_from_the_last(tmp_path):
    settings = ["workflow=sft", "runtime.eval_episode_interval=1", "runtime.offload=always"]
    settings += ["workflow.best=eval_loss", "runtime.eval_at_start=false"]  # the highest loss, of the first episode

    def weights(directory):
        return (directory.export / "model.safetensors").read_bytes()

    first = weights(run(tmp_path / "first", *settings, "runtime.num_episode=1"))
    assert weights(run(tmp_path / "run", *settings)) != first
    assert weights(resume(tmp_path / "run", "runtime.export_best=true")) == first
    longer = resume(tmp_path / "run", "runtime.export_best=false", "runtime.num_episode=4")
    assert weights(longer) == weights(run(tmp_path / "unbroken", *settings, "runtime.num_episode=4"))
    with pytest.raises(Refusal, match="export_best needs"):
        run(tmp_path / "refused", "runtime.export_best=true", "runtime.eval_data_path=null")


def test_a_model_may_move_but_not_change(unbroken, tmp_path):
    model = shutil.copytree(unbroken.export, tmp_path / "model")
    run(tmp_path / "run", *DEMANDING, f"models.policy.path={model}", "runtime.num_episode=1")
    moved = shutil.copytree(model, tmp_path / "moved")
    shutil.copy(tmp_path / "run" / "export" / "model.safetensors", model)
    with pytest.raises(Refusal, match=r"models\.reference\.path.*other weights"):
        resume(tmp_path / "run", "runtime.num_episode=2")
    with pytest.raises(Refusal, match=r"models\.reward.*service"):
        run(unbroken.path, *DEMANDING, "models.reward.url=http://127.0.0.1/score")
    directory = run(tmp_path / "run", *DEMANDING, f"models.policy.path={moved}", "runtime.num_episode=2")
    assert len(directory.metrics.read()) == 2


@pytest.mark.parametrize(
    "settings",
    [["models.ppo_value.path={model}"], ["workflow=grpo", "models.ppo_policy.lora.rank=4"]],
    ids=["head", "adapters"],
)
def test_new_tensors_stay_the_same_when_a_model_moves_before_the_first_checkpoint(tmp_path, settings):
    def at(model):
        own = [setting.format(model=model) for setting in settings]
        return [f"models.policy.path={model}", "runtime.keep_best=false", "runtime.num_episode=2", *own]

    model = save_model(tmp_path / "model")
    whole = run(tmp_path / "whole", *at(model))
    with pytest.raises(Interrupted):
        run(tmp_path / "broken", *at(model), before_step=stop_at(2, "generation"))
    for name in ("moved", "moved-again"):
        model = model.rename(tmp_path / name)
        with pytest.raises(Interrupted):
            run(tmp_path / "broken", *at(model), before_step=stop_at(2, "policy_update"))
    assert not list(tmp_path.glob("broken/checkpoints/*"))
    assert outcome_of(run(tmp_path / "broken", *at(model))) == outcome_of(whole)


def test_a_run_from_a_copy_of_the_model_repeats_the_first(tmp_path):
    model = save_model(tmp_path / "model")
    settings = ["models.ppo_policy.lora.rank=2", "runtime.num_episode=1"]  # new adapters, and the critic's new head
    folders = (model, shutil.copytree(model, tmp_path / "copy"))
    first, second = (run(f"{folder}-run", f"models.policy.path={folder}", *settings) for folder in folders)
    assert outcome_of(first) == outcome_of(second)


def test_with_no_checkpoint_left_old_experience_is_not_replayed_onto_new_weights(unbroken, tmp_path, warned):
    folder = copy_of(unbroken, tmp_path)
    for gone in ("checkpoints", "export"):
        shutil.rmtree(folder / gone)
    directory = resume(folder)
    assert "No checkpoint or journal holds episode 1" in warned()
    assert sorted(entry.name for entry in folder.glob("superseded-*/*")) == ["journal-000003", "metrics.jsonl"]
    assert outcome_of(directory) == outcome_of(unbroken)


@stage(reads=["score"])
def remember(batch, context):
    context.log("remembered", context.state.get("1", [0])[0])
    context.state[1] = (batch["score"].mean(),)


def test_a_stages_state_is_the_same_with_and_without_a_resume(tmp_path):
    settings = [*DEMANDING, f"+workflow.stages.remember.op={__name__}:remember"]
    with pytest.raises(Interrupted):
        run(tmp_path / "broken", *settings, before_step=stop_at(3, "generation"))
    whole = run(tmp_path / "whole", *settings)
    assert outcome_of(resume(tmp_path / "broken")) == outcome_of(whole)
    assert whole.metrics.read()[2]["remembered"] == pytest.approx(whole.metrics.read()[1]["reward_mean"])


def test_a_finished_run_exports_again_in_another_form(tmp_path):
    run(tmp_path, *DEMANDING, "models.ppo_policy.lora.rank=2", "runtime.num_episode=1")
    assert (resume(tmp_path, "models.ppo_policy.lora.export=adapter").export / "adapter_config.json").is_file()
