"""Every workflow runs on images through the real loop."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from conf.errors import Refusal
from conf.load import load_config
from flows.launch.exporting import export_run
from tests.images.rollouts import CODE
from tests.images.tiny import picture, rows_with_pictures, save_vlm, their_inputs, their_logprobs, user, vlm
from tests.models.tiny import load_whole
from tests.support.in_process import Interrupted, fork, resume, run_config, stop_at

pytestmark = pytest.mark.usefixtures("alone")
REWARD = "def reward(prompt, response, row):\n    return sum(map(ord, response)) % 7\n"


def settings(folder, workflow, model, *more, **columns):
    """A run of two episodes of 4 prompts, which takes each of the 8 pictures once."""
    if not (folder / "data").exists():
        rows_with_pictures(folder / "data", **columns)
    own = ["runtime.sample_per_episode=4"]
    if not columns:
        own = ["runtime.sample_per_episode=8", "workflow.samples_per_prompt=2", "sampling.max_new_tokens=5"]
    if workflow in ("grpo", "ppo", "online_dpo", "evaluate") and not any("models.reward." in one for one in more):
        (folder / "reward.py").write_text(REWARD)
        own.append(f"models.reward.function={folder / 'reward.py'}:reward")
    if workflow == "evaluate":
        own = own[1:]
    else:
        own += ["runtime.num_episode=2"]
    paths = [f"runtime.data_path={folder / 'data/rows.jsonl'}", f"runtime.output_dir={folder / 'run'}"]
    named = f"models.{'reward' if workflow == 'reward_model' else 'policy'}.path={model}"
    return load_config([f"workflow={workflow}", named, "report.tensorboard=false", *paths, *own, *more])


def encoded(directory):
    """How many images each stage's tower has encoded."""
    counts = {}
    for step in directory.steps.read():
        if count := sum(rank.get("images", 0) for rank in step["ranks"]):
            counts[step["stage"]] = counts.get(step["stage"], 0) + count
    return counts


def exported(directory):
    return {name: tensor for file in directory.export.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize(
    ("workflow", "family", "more"),
    [
        ("grpo", "qwen3_vl", ["models.ppo_policy.lora.rank=2"]),
        ("grpo", "qwen3_5", ["sampling.tokens_per_round=3"]),
        ("ppo", "gemma3", []),
        ("ppo", "qwen3_5", []),
        ("online_dpo", "llava", []),
    ],
)
def test_a_frozen_tower_encodes_each_image_once_for_all_the_models(workflow, family, more, tmp_path):
    directory = run_config(settings(tmp_path, workflow, vlm(family), *more))
    assert encoded(directory) == {"generation": 8}
    assert directory.metrics.read()[0].get("logprob_gap", 0) < 1e-3
    assert len(list((directory.path / "images").iterdir())) == 8
    assert not (directory.path / "image_features").exists()


def test_a_teacher_with_another_tower_encodes_for_itself(tmp_path):
    directory = run_config(settings(tmp_path, "distill", vlm("idefics3"), f"models.teacher.path={vlm('idefics3', 1)}"))
    assert encoded(directory) == {"generation": 8, "teacher": 8}


def test_an_evaluation_gives_the_answers_of_transformers(tmp_path):
    folder = vlm("qwen2_5_vl")
    directory = run_config(
        settings(tmp_path, "evaluate", folder, "sampling.temperature=0", "workflow.samples_per_prompt=1")
    )
    model = load_whole(folder)
    (file,) = (directory.path / "samples").glob("*.jsonl")
    samples = list(map(json.loads, file.read_text().splitlines()))
    for sample in samples[:3]:
        seed = sample["row"]["seed"]
        inputs = their_inputs(folder, [user(picture(seed, (64, 32 + 16 * (seed % 3))), "What is it?")])
        wanted = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert sample["response_ids"] == wanted.tolist()
    assert len({tuple(sample["response_ids"]) for sample in samples}) > 1


@pytest.mark.parametrize(
    ("workflow", "columns"),
    [("sft", {"completion": "A dog."}), ("dpo", {"chosen": "A dog.", "rejected": "A cat."})],
)
def test_a_trained_tower_changes_and_its_export_loads_with_its_processor(workflow, columns, tmp_path):
    folder, args = shutil.copytree(vlm("qwen3_5"), tmp_path / "model"), ["+data.processor_args.max_pixels=1536"]
    file = folder / "preprocessor_config.json"  # as Qwen2.5-VL's, with the older names that win over `size`
    file.write_text(json.dumps(json.loads(file.read_text()) | {"min_pixels": 1024, "max_pixels": 6144}))
    more = ["models.policy.train_vision=true", "models.policy.optimizer.lr=1e-2", *args]
    directory = run_config(settings(tmp_path, workflow, folder, *more, **columns))
    before, after = load_whole(folder), load_whole(directory.export)
    assert not torch.equal(before.model.visual.patch_embed.proj.weight, after.model.visual.patch_embed.proj.weight)
    asked = [user(picture(0), "What is it?")]
    as_trained = their_inputs(folder, asked, min_pixels=1024, max_pixels=1536)
    assert torch.equal(their_inputs(directory.export, asked)["pixel_values"], as_trained["pixel_values"])
    assert as_trained["pixel_values"].shape != their_inputs(folder, asked)["pixel_values"].shape

    export_run(str(directory.path), str(tmp_path / "again"))
    again = load_whole(tmp_path / "again").state_dict()
    assert all(torch.equal(tensor, again[name]) for name, tensor in after.state_dict().items())


def test_adapters_on_the_tower_load_in_peft_and_as_a_path(tmp_path):
    import peft

    from stages.model_files.folders import model_folder

    folder = vlm("qwen3_5")
    more = [
        f"models.policy.{key}"
        for key in ("train_vision=true", "optimizer.lr=1e-2", "lora.rank=2", "lora.export=adapter")
    ]
    directory = run_config(settings(tmp_path, "sft", folder, *more, completion="A dog."))
    assert any("visual" in name and "lora_B" in name and tensor.any() for name, tensor in exported(directory).items())
    inputs, adapted = (
        their_inputs(folder, [user(picture(0), "?")]),
        peft.PeftModel.from_pretrained(load_whole(folder), directory.export),
    )
    merged = load_whole(model_folder(str(directory.export)))
    torch.testing.assert_close(
        their_logprobs(merged, inputs, [9, 8]),
        their_logprobs(adapted.base_model.model, inputs, [9, 8]),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_a_reward_model_learns_from_images_and_scores_by_them(family, tmp_path):
    trained = run_config(settings(tmp_path / "rm", "reward_model", vlm(family), chosen="A dog.", rejected="A cat."))
    assert sum(encoded(trained).values()) == 8
    (tmp_path / "rl").mkdir()
    directory = run_config(settings(tmp_path / "rl", "grpo", vlm(family), f"models.reward.path={trained.export}"))
    assert encoded(directory) == {"generation": 8}
    assert directory.metrics.read()[0]["reward_failures"] == 0


@pytest.mark.parametrize("more", [[], ["models.ppo_policy.train_vision=true"]])
def test_a_resumed_run_is_bit_identical_and_notices_a_changed_image(more, tmp_path):
    more = [*more, "runtime.num_episode=3", "runtime.save_episode_interval=2", "models.ppo_policy.optimizer.lr=1e-2"]
    whole = run_config(settings(tmp_path / "whole", "grpo", vlm("qwen3_vl"), *more))
    with pytest.raises(Interrupted):
        run_config(settings(tmp_path, "grpo", vlm("qwen3_vl"), *more), before_step=stop_at(2, "policy_update"))
    shutil.rmtree(tmp_path / "run/image_features", ignore_errors=True)  # the trainer now encodes what the sampler had

    file = tmp_path / "data/3.png"
    content = file.read_bytes()
    picture(99, (64, 32)).save(file)
    with pytest.raises(Refusal, match="data_path"):
        resume(tmp_path / "run")
    file.write_bytes(content)
    found, wanted = exported(resume(tmp_path / "run")), exported(whole)
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["models.policy.path=random:llama"], r"rows.jsonl, line 1: it has an image, .* it is a text model"),
        (["models.reference.path=random:llama"], "models.reference"),
        (["models.reward.path=random:reward"], "set models.reward.see_images=false"),
        (["models.policy.train_vision=true"], "ppo_policy"),
        (["models.reference.train_vision=true"], "models.reference.train_vision has no effect"),
        (["models.ppo_policy.see_images=false"], "see_images cannot be false"),
        (["models.policy.see_images=false"], "models.policy.see_images cannot be false"),
        (
            [f"models.ppo_policy.{key}" for key in ("train_vision=true", "lora.rank=2", "lora.targets=[q_proj]")],
            "lora.targets names no layer of the vision tower. Add some of .*qkv",
        ),
        (["+data.processor_args.max_pixel=9"], "Did you mean 'max_pixels'"),
        (["+data.processor_args.size=wide"], "do not suit the processor"),
    ],
)
def test_what_cannot_take_the_images_is_refused_before_launch(more, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        run_config(settings(tmp_path, "grpo", vlm("qwen3_vl"), *more))
    assert not (tmp_path / "run").exists()


def test_a_fork_that_begins_rollouts_shows_their_images_or_is_refused(tmp_path):
    turns = [f"rollout.environment={CODE}:Frames", "sampling.max_new_tokens=400", "rollout.max_turn_tokens=3"]

    def forked(family):
        text = ["runtime.data_path=builtin:tiny_train", "data.as_chat=true", "runtime.num_episode=1"]
        parent = run_config(settings(tmp_path / family, "grpo", vlm(family), *text))
        return fork(parent.path, tmp_path / family / "fork", 1, *turns, "runtime.num_episode=2")

    assert encoded(forked("gemma3"))
    with pytest.raises(Refusal, match=r"for text alone.*models\.policy\.see_images=false"):
        forked("qwen3_5")


def test_a_teacher_whose_processor_gives_other_tokens_is_refused(tmp_path):
    teacher = save_vlm(tmp_path / "teacher", "qwen3_vl")
    file = teacher / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"size": {"shortest_edge": 1024, "longest_edge": 2048}}))
    with pytest.raises(Refusal, match="gives an image other tokens"):
        run_config(settings(tmp_path, "distill", vlm("qwen3_vl"), f"models.teacher.path={teacher}"))


@pytest.mark.parametrize(
    "key", ["data.image_key=photo", "models.ppo_policy.train_vision=true", "+data.processor_args.max_pixels=9"]
)
def test_a_setting_for_images_is_refused_without_any(key, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.jsonl").write_text('{"prompt": "Hello"}\n' * 8)
    with pytest.raises(Refusal, match="has no effect: no row of the data has an image"):
        run_config(settings(tmp_path, "grpo", vlm("qwen3_vl"), key))
