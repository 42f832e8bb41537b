"""Whole runs with a loss of one's own, a critic's warm-up, stop strings and every turn of a dialogue."""

import re
import shlex

import pytest
import torch
from safetensors.torch import load_file

from conf.errors import Refusal
from conf.load import load_config
from flows.plan.compiler.unused import idle_settings
from flows.plan.hardware import plan_for
from flows.process.errors import RunFailed
from flows.store.samples import read_samples
from stages.model_files.folders import model_folder
from tests.chat.support import PLAIN
from tests.chat.test_dialogues import TALK
from tests.data.support import saved
from tests.support.in_process import Interrupted, resume, run, run_config, stop_at, tiny
from tests.support.processes import ROOT
from tests.support.results import metrics_of, outcome_of

SHORT = ["runtime.num_episode=1", "runtime.eval_data_path=null", "runtime.offload=never"]
LOSSES = """
import torch
from torch.nn.functional import logsigmoid

def clipped(ratio, advantages):
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)

def likelihood(logprobs):
    return -logprobs

def dpo(chosen_logprobs, chosen_ref_logprobs, rejected_logprobs, rejected_ref_logprobs, beta):
    return -logsigmoid(beta * (chosen_logprobs - chosen_ref_logprobs - (rejected_logprobs - rejected_ref_logprobs)))

def ranking(chosen_scores, rejected_scores):
    return -logsigmoid(chosen_scores - rejected_scores), {"one": 1}

def by_score(logprobs, score, entropy):
    return -score * logprobs - 0.1 * entropy, {"entropy": entropy}

def anchored(logprobs, ref_logprobs):
    return (logprobs - ref_logprobs) ** 2

def averaged(logprobs):
    return -logprobs.mean()

def detached(logprobs):
    return logprobs.detach()

WEIGHT = 1
"""


@pytest.fixture(scope="module")
def losses(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("losses") / "my_losses.py", LOSSES)


def test_the_guides_loss_works_as_written(tmp_path, monkeypatch):
    guide = (ROOT / "docs" / "own-stage.md").read_text().partition("## Your own loss")[2]
    name, text = re.search(r"`(mine/\S+)`:\n\n```python\n(.*?)```", guide, re.DOTALL).groups()
    (tmp_path / "mine").mkdir()
    (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    directory = run_config(load_config(shlex.split(re.search("python -m flows.grpo (.*)", guide)[1]), None, "grpo"))
    for row in directory.metrics.read():
        assert 2 / 1.1 - 0.2 < row["loss_gate"] < 2.2
        assert row["policy_grad_norm"] > 0
    assert list(directory.path.glob("code/*/sapo.py"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workflow", "own"),
    [
        ("grpo", ["clipped"]),
        ("sft", ["likelihood"]),
        ("dpo", ["dpo", "algorithm.loss_args.beta=0.1"]),
        ("reward_model", ["ranking"]),
    ],
)
def test_the_workflows_loss_written_as_ones_own_trains_alike(tmp_path, losses, workflow, own):
    settings = [f"workflow={workflow}", *SHORT]
    (expected,) = metrics_of(run(tmp_path / "built-in", *settings))
    (found,) = metrics_of(run(tmp_path / "own", *settings, f"algorithm.loss={losses}:{own[0]}", *own[1:]))
    expected.pop("clip_fraction", None)
    assert found.pop("loss_one", 1) == 1
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_a_loss_gets_the_entropy_and_the_columns_that_its_stage_reads(tmp_path, losses):
    settings = [f"algorithm.loss={losses}:by_score", "workflow.stages.policy_update.reads=[score]"]
    (row,) = run(tmp_path, "workflow=rloo", *SHORT, *settings).metrics.read()
    assert row["loss_entropy"] == pytest.approx(5.547, abs=0.005)  # just under that of 260 equally likely tokens
    assert row["loss_entropy"] == pytest.approx(row["entropy"], abs=0.15)  # which is estimated from a few samples


@pytest.mark.parametrize(("name", "cause"), [("averaged", r"Tensor of shape \(\)"), ("detached", "no gradient")])
def test_a_wrong_result_is_named(tmp_path, losses, name, cause):
    with pytest.raises((Refusal, RunFailed), match=f"algorithm.loss .*{cause}"):
        run(tmp_path, "workflow=sft", *SHORT, f"algorithm.loss={losses}:{name}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm.loss=cispoo", "Did you mean 'cispo'"),
        ("algorithm.loss=cispo workflow=dpo", "'dpo' has none"),
        ("algorithm.loss={}:clipd", "Did you mean 'clipped'"),
        ("algorithm.loss={}:WEIGHT", "not a Python function"),
        ("algorithm.loss={}:clipped workflow=sft", "asks for 'ratio'"),
        ("algorithm.loss={}:by_score", "asks for 'score'"),
        ("algorithm.loss={}:anchored algorithm.kl_coef=0", "only where algorithm.kl_coef"),
        ("algorithm.loss={}:dpo workflow=dpo", "asks for 'beta'"),
        ("algorithm.loss={}:dpo workflow=dpo algorithm.loss_args.betta=1", "Did you mean 'beta'"),
        ("algorithm.loss={}:clipped algorithm.loss_args.ratio=1", "name of an input"),
        ("algorithm.loss_args.beta=1", "for a loss of your own"),
        ("algorithm.importance_mask=[2]", r"\[low, high\]"),
        ("algorithm.importance_mask=[2,0.5]", r"\[low, high\]"),
        ("algorithm.overlong_buffer=13", "cannot be larger"),
        ("algorithm.overlong_buffer=13 workflow=online_dpo", "cannot be larger"),
        ("algorithm.critic_warmup_episodes=1 workflow=grpo", "has no critic"),
        ("sampling.stop=[a,\\'\\']", r"sampling.stop\[1\]"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_launch(tmp_path, losses, settings, message):
    with pytest.raises(Refusal, match=message):
        plan_for(tiny(tmp_path, *shlex.split(settings.format(losses))))


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.cispo_cap=3",
        "algorithm.loss=cispo algorithm.clip_ratio_high=4",
        "algorithm.importance_mask=[0,2]",
        "algorithm.recompute_logprobs=always algorithm.importance_mask=[0,2] algorithm.importance_cap=3",
        "algorithm.overlong_penalty=2",
        "workflow=sft sampling.stop=[a]",
        "workflow=sft data.max_tokens=99 sampling.max_new_tokens=9",
    ],
)
def test_a_setting_that_another_switches_off_is_named(tmp_path, settings):
    config = tiny(tmp_path, *settings.split())
    idle = idle_settings(config, plan_for(config), set())
    (sentence,) = [*idle.refused, *idle.spared]
    assert sentence.startswith(settings.split()[-1].partition("=")[0] + " has no effect")


@pytest.mark.slow
def test_in_the_warm_up_only_the_critic_moves(tmp_path):
    settings = ["algorithm.critic_warmup_episodes=2", "algorithm.kl_target=1", "runtime.eval_data_path=null"]
    settings += ["models.ppo_policy.optimizer.schedule=linear", "runtime.keep_checkpoints=2", "runtime.num_episode=4"]
    directory = run(tmp_path / "whole", *settings)
    rows = directory.metrics.read()
    assert [(row["policy_steps"], row["value_steps"]) for row in rows] == [(0, 2), (0, 2), (2, 2), (2, 2)]
    assert [row["policy_lr"] for row in rows[2:]] == pytest.approx([0.875e-3, 0.375e-3])
    assert [row["kl_coef"] == 0.05 for row in rows] == [True, True, True, False]

    def saved_state(model):
        folder = directory.path / "checkpoints" / "episode-000002" / model
        return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}

    policy, start = saved_state("ppo_policy"), load_file(model_folder("random:llama") / "model.safetensors")
    moments = [key for key in policy if key.startswith("exp_avg")]
    assert (len(moments), len(policy)) == (2 * len(start), 3 * len(start))
    assert not any(policy[key].any() for key in moments)
    assert all(torch.equal(policy[key], start[key.partition("/")[2]].flatten()) for key in policy.keys() - moments)
    assert any(value.any() for key, value in saved_state("ppo_value").items() if key.startswith("exp_avg"))

    with pytest.raises(Interrupted):
        run(tmp_path / "broken", *settings, before_step=stop_at(4, "policy_update"))
    assert outcome_of(resume(tmp_path / "broken")) == outcome_of(directory)


def test_cispo_with_masked_weights_stop_strings_and_the_overlong_penalty(tmp_path):
    algorithm = ["loss=cispo", "importance_mask=[0.5,2]", "recompute_logprobs=always", "overlong_buffer=6"]
    stop = f"sampling.stop=[{','.join('abcdefghijklmnopqrstuvwxyz')}]"
    directory = run(tmp_path, "workflow=grpo", *SHORT, stop, *(f"algorithm.{setting}" for setting in algorithm))
    (row,), samples = directory.metrics.read(), read_samples(directory.path, "train", 1)
    stopped = [sample for sample in samples if re.search("[a-z]", sample["response"])]
    assert stopped
    assert all(re.fullmatch("[^a-z]*[a-z]", one["response"]) and one["finish_reason"] == "stop" for one in stopped)
    penalties = [max(len(sample["response_ids"]) - 6, 0) / 6 for sample in samples]
    assert row["overlong_penalty"] == pytest.approx(sum(penalties) / len(penalties))
    assert (row["importance_masked_fraction"], row["policy_steps"]) == (0, 2)


@pytest.mark.parametrize("rewrites", [False, True])
def test_sft_on_every_turn_has_transformers_loss(tmp_path, rewrites):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    template = PLAIN.replace("<|turn|>", "<turn>").replace("<|done|>", "</s>")
    if rewrites:
        template = template.replace("m.content", "m.content if loop.last else m.content ~ '!'")
    data = saved(tmp_path / "rows.jsonl", [{"messages": TALK}])
    settings = [f"runtime.data_path={data}", f"runtime.eval_data_path={data}", "runtime.num_episode=1"]
    settings += [
        "runtime.sample_per_episode=2",
        "runtime.train_global_batch_size=2",
        "runtime.train_micro_batch_size=1",
    ]
    settings += [f"data.chat_template={saved(tmp_path / 'chat.jinja', template)}", "data.train_on=all"]
    directory = run(tmp_path / "run", "workflow=sft", *settings)

    folder = model_folder("random:llama")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    total = count = 0
    for at in (1, 3):
        prompt = tokenizer.apply_chat_template(TALK[:at], chat_template=template, add_generation_prompt=True)[
            "input_ids"
        ]
        turn = tokenizer.encode(TALK[at]["content"] + "</s>")
        loss = model(torch.tensor([prompt + turn]), labels=torch.tensor([[-100] * len(prompt) + turn])).loss
        total, count = total + loss.item() * len(turn), count + len(turn)
    (row,) = directory.metrics.read()
    assert [row["policy_loss"], directory.metadata().baseline["eval_loss"]] == pytest.approx([total / count] * 2, 1e-5)
    assert row["policy_steps"] == 1
    assert len(read_samples(directory.path, "train", 1)) == (4 if rewrites else 2)
