import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from conf.errors import Refusal
from flows.launch.checks import check_run
from flows.plan.hardware import plan_for
from flows.store.journal import Round
from flows.store.samples import read_samples
from stages.model_files.folders import model_folder
from stages.ops.distill import teacher_advantage
from tests.engines.support import save_model
from tests.stages.helpers import context_for, episode, metric, ragged
from tests.support.in_process import run, tiny

DISTILL = ["workflow=distill", "runtime.offload=never"]


def log_probabilities(model, tokenizer, sample, temperature):
    prompt, response = tokenizer.encode(sample["prompt"]), sample["response_ids"]
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(response)), response].detach()


@pytest.mark.parametrize("width", [260, 320])
def test_the_reverse_kl_is_transformers_with_a_teacher_of_another_size(tmp_path, width):
    folders = model_folder("random:llama"), save_model(tmp_path / "teacher", "qwen2", hidden_size=96, vocab_size=width)
    settings = [f"models.teacher.path={folders[1]}", "sampling.temperature=0.7", "runtime.num_episode=1"]
    directory = run(tmp_path / "run", *DISTILL, *settings)
    tokenizer, models = (
        AutoTokenizer.from_pretrained(folders[0]),
        list(map(AutoModelForCausalLM.from_pretrained, folders)),
    )
    for phase, number, found in (
        ("eval", 0, directory.metadata().baseline["eval_reverse_kl"]),
        ("train", 1, directory.metrics.read()[0]["reverse_kl"]),
    ):
        samples = read_samples(directory.path, phase, number)
        student, teacher = (torch.cat([log_probabilities(m, tokenizer, one, 0.7) for one in samples]) for m in models)
        assert found == pytest.approx((student - teacher).mean().item(), abs=1e-4)


@pytest.mark.parametrize("fast_paths", [True, False])
def test_a_teacher_that_ends_with_another_token_is_asked_whether_it_would_stop(tmp_path, fast_paths):
    """The student stops at 2 or at a letter, which it often draws. The teacher stops at 3."""
    letters = list(range(70, 130))
    folders = (
        save_model(tmp_path / "student", eos_token_id=letters),
        save_model(tmp_path / "teacher", seed=1, eos_token_id=3),
    )
    settings = [f"models.policy.path={folders[0]}", f"models.teacher.path={folders[1]}", "runtime.num_episode=1"]
    directory = run(tmp_path / "run", *DISTILL, *settings, f"runtime.fast_paths={fast_paths}")
    tokenizer, teacher = AutoTokenizer.from_pretrained(folders[1]), AutoModelForCausalLM.from_pretrained(folders[1])
    (record,), samples = directory.journal.read(Round("train", 1), "teacher"), read_samples(directory.path, "train", 1)
    assert any(sample["finish_reason"] == "stop" for sample in samples)
    for sample, found in zip(samples, record.outcome.batch["teacher_logprobs"], strict=True):
        expected = log_probabilities(teacher, tokenizer, sample, 1.0)
        if sample["finish_reason"] == "stop":
            logits = teacher(torch.tensor([tokenizer.encode(sample["prompt"]) + sample["response_ids"][:-1]])).logits
            expected[-1] = logits[0, -1].softmax(-1)[[2, 3, *letters]].sum().log().item()
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_teacher_is_known_by_its_op_and_not_by_its_name(tmp_path):
    renamed = [f"workflow.{part}.teacher.model=reference" for part in ("stages", "eval")]
    student = save_model(tmp_path / "student", vocab_size=520)
    config = tiny(tmp_path, *DISTILL, *renamed, f"models.policy.path={student}", "models.reference.path=random:llama")
    check_run(config, plan_for(config), weights="skip")
    config = tiny(tmp_path, f"models.policy.path={student}", "models.reference.path=random:llama")
    with pytest.raises(Refusal, match="no probability for some"):
        check_run(config, plan_for(config), weights="skip")


def test_a_student_may_have_more_padding_than_its_teacher(tmp_path):
    student = save_model(tmp_path / "student", vocab_size=520)
    directory = run(tmp_path / "run", *DISTILL, f"models.policy.path={student}", "runtime.num_episode=1")
    assert any(max(sample["response_ids"]) >= 260 for sample in read_samples(directory.path, "train", 1))
    assert directory.metrics.read()[0]["policy_steps"] == 2


@pytest.mark.parametrize(("gamma", "expected"), [(0.0, [-1, 2, -3]), (0.5, [0, 2, -3])])
def test_a_tokens_advantage_is_how_much_likelier_the_teacher_finds_it(gamma, expected):
    student = ragged([[-1, -3], [-1]])
    batch = episode([0, 0], [2, 1], old_logprobs=student, teacher_logprobs=ragged([[-2, -1], [-4]]))
    context = context_for(gamma=gamma, whiten_advantages=False)
    assert teacher_advantage(batch, context)["advantages"].values.tolist() == expected
    assert metric(context, "reverse_kl") == pytest.approx(2 / 3)


@pytest.mark.parametrize(("one", "other"), [("a", "b"), ("<s>", "<turn>")])
def test_a_teacher_with_another_tokenizer_is_refused_by_name(tmp_path, one, other):
    file = save_model(tmp_path / "teacher") / "tokenizer.json"
    text = file.read_text().replace(json.dumps(one), "SWAP").replace(json.dumps(other), json.dumps(one))
    file.write_text(text.replace("SWAP", json.dumps(other)))
    config = tiny(tmp_path / "run", *DISTILL, f"models.teacher.path={file.parent}")
    with pytest.raises(Refusal, match=r"models\.teacher.*tokenizer"):
        check_run(config, plan_for(config), weights="skip")


def test_a_missing_teacher_is_named(tmp_path):
    with pytest.raises(Refusal, match=r"Set models\.teacher\.path"):
        run(tmp_path, *DISTILL, "models.teacher.path=null")


def test_a_reward_may_be_evaluated_and_pick_the_best(tmp_path):
    with pytest.raises(Refusal, match="eval_reverse_kl is no KL"):
        plan_for(tiny(tmp_path, *DISTILL, "sampling.eval_temperature=0"))
    settings = ["+algorithm.rewards.reward=1", "workflow.best=eval_reward_mean", "sampling.eval_temperature=0"]
    (row,) = run(tmp_path, *DISTILL, *settings, "runtime.num_episode=1").metrics.read()
    assert np.isfinite(row["eval_reward_mean"])
    assert "reward_mean" not in row


@pytest.mark.slow
def test_the_student_nears_its_teacher(tmp_path):
    teacher = run(tmp_path / "teacher", "workflow=sft", "runtime.num_episode=6", "models.policy.optimizer.lr=0.005")
    settings = ["models.policy.path=random:gpt2", f"models.teacher.path={teacher.export}", "runtime.num_episode=20"]
    settings += ["models.ppo_policy.optimizer.lr=0.01", "runtime.eval_episode_interval=20", "runtime.keep_best=false"]
    settings += ["runtime.sample_per_episode=32", "runtime.train_global_batch_size=16"]
    directory = run(tmp_path / "student", *DISTILL, *settings, "runtime.save_episode_interval=20")
    before, after = directory.metadata().baseline["eval_reverse_kl"], directory.metrics.read()[-1]["eval_reverse_kl"]
    assert after < 0.5 * before
