"""Forks, trials, rescoring, recipes and the data's preview work with images."""

import json
import shutil

import pytest
import torch

from conf.errors import Refusal
from conf.load import load_config
from flows.launch.previewing import show_data
from flows.recipe.inputs import changed, inputs_of
from flows.rescore.__main__ import main as rescore
from flows.store.directory import RunDirectory
from flows.store.samples import read_samples
from tests.images.test_rewards import images_sent
from tests.images.test_workflows import encoded, exported, settings
from tests.images.tiny import file_of, picture, rows_with_pictures, vlm
from tests.recipe.support import SFT, run_recipe, write
from tests.runs.test_disk import leave_free  # noqa: F401
from tests.support.in_process import fork, resume, run_config
from tests.support.service import chat_endpoint
from tests.trial.conftest import no_imports_of_earlier_tests, trial  # noqa: F401

REWARD = """
def red(prompt, response, row):
    assert row["image"] == prompt[0]["content"][0]["image"]
    return row["image"].getpixel((0, 0))[0]
"""
RUBRIC = "models.reward.judge.rubric=Right"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    (folder / "colours.py").write_text(REWARD)
    more = ["models.ppo_policy.optimizer.lr=1e-2", "runtime.save_episode_interval=2", "runtime.num_episode=4"]
    return run_config(settings(folder, "grpo", vlm("qwen3_vl"), *more))


def red(seed):
    return picture(seed).getpixel((0, 0))[0]


def files_of(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


def tried(folder, *more):
    data = rows_with_pictures(folder / "data")
    own = [f"models.policy.path={vlm('qwen3_vl')}", "sampling.max_new_tokens=4", "data.shuffle=false"]
    return ["workflow=grpo", "workflow.samples_per_prompt=2", f"runtime.data_path={data}", *own, *more]


def test_a_fork_of_a_moved_run_replays_its_images_and_keeps_them(finished, tmp_path):
    parent = RunDirectory(shutil.copytree(finished.path, tmp_path / "moved"))
    of_a_tool, damaged = (parent.images.add(file_of(picture(seed))).digest for seed in (20, 21))
    (parent.images.folder / damaged).write_text("no image")
    assert not parent.checkpoints.has(3)
    child = fork(parent.path, tmp_path / "fork", 3)
    assert set(child.image_digests()) == set(parent.image_digests()) - {damaged}
    assert (child.images.folder / of_a_tool).stat().st_nlink == 1
    found, wanted = exported(child), exported(parent)
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)

    shutil.rmtree(parent.path)
    moved = child.path.rename(tmp_path / "elsewhere")
    leftover = moved / "images" / f"{of_a_tool}.{'0' * 16}.partial"
    leftover.touch()
    assert resume(moved, "runtime.num_episode=5").finished_episodes() == 5
    assert not leftover.exists()


def test_a_trial_gives_its_reward_the_images_and_writes_no_run(trial, tmp_path, capsys, monkeypatch):  # noqa: F811
    (tmp_path / "colours.py").write_text(REWARD)
    monkeypatch.chdir(tmp_path)
    (batch,) = trial(*tried(tmp_path, "models.reward.function=colours.py:red", "runtime.output_dir=run"))
    assert batch["score"].tolist() == [red(row["seed"]) for row in batch["row"]]
    assert "[user] [image]What is it?" in capsys.readouterr().out
    assert {file.name for file in tmp_path.iterdir()} - {"__pycache__"} == {"colours.py", "data"}
    with pytest.raises(Refusal, match=r"set models\.reward\.see_images=false"):
        trial(*tried(tmp_path, "models.reward.path=random:reward"))


def test_a_trial_sends_an_endpoint_each_prompts_own_image(trial, tmp_path):  # noqa: F811
    def reply(body):
        (image,) = images_sent(body["messages"][0])
        return str(image.getpixel((0, 0))[0])

    with chat_endpoint(reply) as (url, _):  # the first and the fourth picture have one size, and so the same ids
        (batch,) = trial(
            "--url", url, "--model", "any", "--prompts", 4, *tried(tmp_path, "models.reward.function=length")
        )
    assert list(batch["response"]) == [str(red(seed)) for seed in range(4) for _ in range(2)]


def test_rescoring_gives_a_new_reward_the_images_and_writes_nothing(finished, tmp_path, capsys):
    run = shutil.copytree(finished.path, tmp_path / "moved")
    before, function = files_of(run), f"models.reward.function={finished.path.parent}/colours.py:red"
    rescore([str(run), function, "--episodes", "1"])
    reds = [red(sample["row"]["seed"]) for sample in read_samples(run, "train", 1)]
    assert f"-> {sum(reds) / len(reds):.4g}." in capsys.readouterr().out
    judged = [str(run), "--episodes", "1", "models.reward.function=null", RUBRIC, "models.reward.judge.max_score=2"]
    rescore([*judged, f"models.reward.path={vlm('qwen3_vl')}"])
    seen = capsys.readouterr().out
    rescore([*judged, f"models.reward.path={vlm('qwen3_vl')}", "models.reward.see_images=false"])
    assert seen != capsys.readouterr().out
    assert files_of(run) == before
    with pytest.raises(Refusal, match=r"set models\.reward\.see_images=false"):
        rescore([*judged, "models.reward.path=random:llama"])
    shutil.rmtree(run / "images")
    with pytest.raises(Refusal, match="is missing, and 'reward' would be given that image"):
        rescore([str(run), function])
    rescore([str(run), "models.reward.function=length"])


def test_a_recipe_notices_a_changed_image(tmp_path):
    config = settings(tmp_path, "sft", vlm("qwen3_vl"), completion="A dog.")
    before = inputs_of(config, [])
    picture(99).save(tmp_path / "data/3.png")
    assert changed(before, inputs_of(config, [])) == ["the data's images"]


def test_the_preview_counts_an_images_placeholders(tmp_path, capsys):
    show_data(load_config(tried(tmp_path)))
    shown = capsys.readouterr().out
    assert "<|vision_start|>[image 64x32]<|vision_end|>What is it?" in shown
    assert "'<|vision_start|>' '<|image_pad|>'[x8] '<|vision_end|>'" in shown
    assert "Of those, tokens of images: least 8, median 12, 95th percentile 16, most 16" in shown
    show_data(load_config(tried(tmp_path, "data.preview=jsonl")))
    assert json.loads(capsys.readouterr().out.splitlines()[0])["image"].startswith("<image:")


def test_a_run_is_refused_where_the_images_that_it_takes_would_not_fit(tmp_path, leave_free):  # noqa: F811
    rows = rows_with_pictures(tmp_path / "data")
    for file in rows.parent.glob("*.png"):  # a decoder ignores what follows the image
        file.write_bytes(file.read_bytes() + bytes(2**22))
    leave_free(28 * 2**20)
    with pytest.raises(Refusal, match=r"images 32\.\d MiB"):
        run_config(settings(tmp_path, "grpo", vlm("llava")))
    half = run_config(settings(tmp_path, "grpo", vlm("llava"), "runtime.num_episode=1"))
    assert len(list((half.path / "images").iterdir())) == 4
    resume(half.path, "runtime.num_episode=2")


def test_a_recipe_hands_on_a_model_that_still_sees(tmp_path):
    (tmp_path / "colours.py").write_text(REWARD)
    common = {"runtime.data_path": str(rows_with_pictures(tmp_path / "data", response="red")), "runtime.num_episode": 1}
    common |= {"runtime.sample_per_episode": 8, "report.tensorboard": False}
    grpo = {"workflow": "grpo", "models.policy.path": SFT, "sampling.max_new_tokens": 3}
    grpo |= {"models.reward.function": f"{tmp_path}/colours.py:red"}
    steps = {"sft": {"workflow": "sft", "models.policy.path": str(vlm("idefics3"))}, "grpo": grpo}
    file = write(tmp_path, steps, settings=common)
    assert run_recipe(file) == ["sft", "grpo"]
    assert encoded(RunDirectory(tmp_path / "runs/grpo")) == {"generation": 1}
    assert run_recipe(file) == []


def test_a_rollback_replays_the_updates_on_images(tmp_path):
    rate = "models.ppo_policy.optimizer.lr"
    more = ["sampling.max_new_tokens=24", "sampling.ignore_eos=true", "algorithm.kl_coef=0.1", f"{rate}=1e-4"]
    more += ["runtime.save_episode_interval=2"]
    sound = run_config(settings(tmp_path / "sound", "grpo", vlm("qwen3_vl"), *more, "runtime.num_episode=3"))
    ruined = shutil.copytree(sound.path, tmp_path / "ruined")
    ended = resume(
        ruined, f"{rate}=1.0", "runtime.num_episode=8", "health.on_collapse=rollback", "health.lr_factor=1e-4"
    )
    assert [rollback.to for rollback in ended.metadata().rollbacks] == [3]
    found, wanted = exported(ended), exported(resume(sound.path, "runtime.num_episode=8"))
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)
