"""What is refused or said before a launch, by `flows.plan` alike, and what stays fixed for the run."""

import json
import shutil
import sys
import time

import huggingface_hub.constants
import pytest
import torch

from conf.errors import Refusal
from flows.launch.prepare import prepare
from flows.plan.__main__ import main as plan_command
from flows.plan.hardware import embedded_hardware
from stages.model_files.folders import download
from tests.chat.support import PLAIN, say, tokenizer_for
from tests.data.support import saved
from tests.models.tiny import save_tiny
from tests.support.in_process import resume, run, tiny

SHORT = ["runtime.num_episode=1", "runtime.sample_per_episode=2", "runtime.train_global_batch_size=2"]
SHORT += ["runtime.eval_data_path=null", "runtime.offload=never", "cluster.peak_tflops=1"]
FROZEN_SFT = [*SHORT, "workflow=sft", "models.policy.optimizer.lr=0"]  # so each episode has the same loss
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


def chat_model(folder, template, **changes):
    tokenizer = tokenizer_for(template)
    return save_tiny(folder, tokenizer=tokenizer, vocab_size=len(tokenizer), **changes)


def dialogue(tmp_path, **fields):
    rows = [{"messages": [say("user", "Why rain?"), say("assistant", "Clouds.", **fields)]}]
    return f"runtime.data_path={saved(tmp_path / 'rows.jsonl', rows)}"


def prepared(folder, *overrides):
    config = tiny(folder, *overrides)
    with prepare(config, embedded_hardware(config)) as result:
        return result


def planned(monkeypatch, capsys, *overrides):
    monkeypatch.setattr(sys, "argv", ["flows.plan", "+experiment=tiny", "plan.format=json", *overrides])
    plan_command()
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("overrides", "model", "cause"),
    [
        ("models.ppo_policy={num_gpu:2,tensor_model_parallel_size:2,zero_stage:3}", None, "zero_stage=3"),
        ("sampling.max_new_tokens=2048", None, "no room for a prompt"),
        ("models.reward.path=random:llama", None, "no trained reward head"),
        ("models.reward.function=maths", None, "Did you mean 'math'"),
        ("runtime.export_best=true runtime.keep_best=false", None, "export_best"),
        ("models.policy.revision=v2", None, "revision would do nothing"),
        ("models.ppo_policy.lora={rank:2,targets:[qproj]}", {}, "no linear layer 'qproj'"),
        ("", {"kind": "bert"}, "see the later ones"),
        ("", {"kind": "phi3", "original_max_position_embeddings": 24, "rope_parameters": LONG_ROPE}, "RoPE"),
        ("models.reference.path=random:llama", {"vocab_size": 300}, "vocab_size of 260"),
    ],
)
def test_the_plan_refuses_what_a_launch_refuses(tmp_path, monkeypatch, capsys, overrides, model, cause):
    overrides = overrides.split()
    if model is not None:
        save_tiny(tmp_path / "model", **model)
        overrides.append(f"models.policy.path={tmp_path}/model")
    with pytest.raises(Refusal, match=cause) as by_plan:
        planned(monkeypatch, capsys, *overrides)
    with pytest.raises(Refusal) as by_launch:
        prepared(tmp_path / "run", *overrides)
    assert str(by_plan.value) == str(by_launch.value)
    assert not (tmp_path / "run").exists()


def test_the_plan_lists_what_this_machine_lacks(tmp_path, monkeypatch, capsys):
    assert planned(monkeypatch, capsys)["launch_needs"] == []
    (lack,) = planned(monkeypatch, capsys, "runtime.data_path=/no/such.jsonl")["launch_needs"]
    with pytest.raises(Refusal) as refusal:
        prepared(tmp_path, "runtime.data_path=/no/such.jsonl")
    assert lack == str(refusal.value)


def test_an_experiments_held_out_rows_are_not_evaluated_beside_the_users_data(tmp_path):
    assert prepared(tmp_path / "shipped").held_out
    assert not prepared(tmp_path / "own", dialogue(tmp_path)).held_out


def test_a_prompt_that_the_reward_models_template_refuses_is_refused_before_launch(tmp_path):
    from transformers import AutoModelForSequenceClassification

    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + PLAIN
    chat_model(tmp_path / "judge", strict, auto=AutoModelForSequenceClassification, num_labels=1)
    with pytest.raises(Refusal, match=r"models\.reward .* no system role"):
        prepared(tmp_path / "run", f"models.reward.path={tmp_path}/judge", "data.system_prompt=Be brief.")


def test_a_templates_date_and_text_are_fixed_for_the_run(tmp_path, monkeypatch):
    chat_model(tmp_path / "model", PLAIN)
    template = saved(tmp_path / "t.jinja", "{{ strftime_now('%d %H') }}" + PLAIN)
    run(
        tmp_path / "run",
        *FROZEN_SFT,
        dialogue(tmp_path),
        f"models.policy.path={tmp_path}/model",
        f"data.chat_template={template}",
    )
    text = template.read_text()
    template.write_text(PLAIN)
    with pytest.raises(Refusal, match="not the template that the run began with"):
        resume(tmp_path / "run", "runtime.num_episode=2")
    template.unlink()
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "AAA+11" if time.timezone <= 0 else "AAA-11")
        time.tzset()
        directory = resume(tmp_path / "run", "runtime.num_episode=2")
    time.tzset()
    first, second = directory.metrics.read()
    assert first["policy_loss"] == second["policy_loss"]
    assert (directory.export / "chat_template.jinja").read_text() == text


def test_changed_reasoning_or_a_changed_template_is_noticed_on_resume(tmp_path):
    template = PLAIN.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    chat_model(tmp_path / "model", template)
    run(
        tmp_path / "run", *FROZEN_SFT, dialogue(tmp_path, reasoning_content="R"), f"models.policy.path={tmp_path}/model"
    )
    # Its traceback keeps the tokenizer alive, as a notebook's would. The next resume must still read the new template.
    with pytest.raises(Refusal, match="the reasoning or the tool calls") as _kept:
        resume(tmp_path / "run", "runtime.num_episode=2", dialogue(tmp_path, reasoning_content="S"))
    (tmp_path / "model" / "chat_template.jinja").write_text("!" + template)
    with pytest.raises(Refusal, match="the model's chat template"):
        resume(tmp_path / "run", "runtime.num_episode=2", dialogue(tmp_path, reasoning_content="R"))


def test_a_reward_knows_that_the_prompt_has_opened_the_reasoning(tmp_path):
    """The model is made to say `x</think>y` and stop."""
    template = PLAIN + "{% if add_generation_prompt %}<think>{% endif %}{# </think> #}"
    model, tokenizer = chat_model(tmp_path / "model", template), tokenizer_for(template)
    chain = tokenizer.convert_tokens_to_ids(["<think>", "x", "</think>", "y", "<|done|>"])
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for place, token in enumerate(chain[:-1]):
            model.model.embed_tokens.weight[token, place] = 1
            model.lm_head.weight[chain[place + 1], place] = 20
    model.save_pretrained(tmp_path / "model")
    reward = ("models.reward.function=format", "models.reward.num_cpu=1")
    directory = run(
        tmp_path / "run",
        "runtime.eval_data_path=null",
        "workflow=evaluate",
        dialogue(tmp_path),
        f"models.policy.path={tmp_path}/model",
        *reward,
    )
    sample = json.loads(next(directory.path.glob("samples/eval-*")).read_text())
    assert (sample["response"], sample["finish_reason"], sample["score"]) == ("x</think>y", "stop", 1)


def test_a_push_to_the_hub_does_not_change_a_resumed_run(tmp_path, monkeypatch):
    """The hub's client is real, and works offline on a cache with two commits."""
    repository, (old, new) = tmp_path / "cache" / "models--someone--model", ("a" * 40, "b" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for commit, spread in ((old, 0.02), (new, 0.5)):
        chat_model(repository / "snapshots" / commit, PLAIN, initializer_range=spread)
    (repository / "refs").mkdir()

    def push(commit):
        (repository / "refs" / "main").write_text(commit)
        download.cache_clear()

    settings = (*FROZEN_SFT, dialogue(tmp_path), "models.policy.path=someone/model")
    push(old)
    run(tmp_path / "run", *settings)
    push(new)
    first, second = (row["policy_loss"] for row in resume(tmp_path / "run", "runtime.num_episode=2").metrics.read())
    assert first == second
    with pytest.raises(Refusal, match=f"the run began with {old}"):
        resume(tmp_path / "run", "runtime.num_episode=3", "models.policy.revision=main")
    for revision, is_old in ((old, True), ("main", False)):
        (row,) = run(tmp_path / revision, *settings, f"models.policy.revision={revision}").metrics.read()
        assert (row["policy_loss"] == first) == is_old
    shutil.rmtree(repository)
    download.cache_clear()


@pytest.mark.parametrize("revision", [None, "a" * 40])
def test_an_offline_cache_may_lack_the_licence(tmp_path, monkeypatch, revision):
    repository, commit = tmp_path / "models--someone--model", "a" * 40
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    snapshot = repository / "snapshots" / commit
    chat_model(snapshot, PLAIN)
    listed = {name: {"size": 1, "blob_id": "b" * 40} for name in ("LICENSE", "config.json", "model.safetensors")}
    for name, text in (
        ("refs/main", commit),
        (f"trees/{commit}.json", json.dumps({"format_version": 1, "files": listed})),
    ):
        (repository / name).parent.mkdir()
        (repository / name).write_text(text)
    assert download.__wrapped__("someone/model", revision, weights=True) == snapshot
