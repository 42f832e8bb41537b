"""Each workflow learns, survives an interruption, and hands its export to the next."""

import re
import shlex
from statistics import mean

import pytest

from conf.load import load_config
from tests.engines.support import save_model
from tests.support.in_process import Interrupted, resume, run, run_config, stop_at
from tests.support.processes import ROOT
from tests.support.results import computed_twice, outcome_of
from tests.support.rounds import AHEAD

BRISK = ["runtime.offload=never", "runtime.keep_best=false", "runtime.save_episode_interval=100"]
# A response is rewarded for each ASCII letter in it.
LETTERS = [f"models.reward.function={__file__}:letters", "models.reward.num_cpu=1", "sampling.max_new_tokens=4"]
ONLINE = [
    *LETTERS,
    "runtime.sample_per_episode=32",
    "runtime.train_global_batch_size=16",
    "models.ppo_policy.optimizer.lr=0.01",
    "algorithm.kl_coef=0.001",
]
LORA = ["models.ppo_policy.lora.rank=8", "models.ppo_value.lora.rank=8", "models.ppo_policy.optimizer.lr=0.02"]


def letters(prompt, response, row):
    return len(re.findall("[A-Za-z]", response)) / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "metric", "least_gain"),
    [
        *((["workflow=" + name, *ONLINE], "reward_mean", 0.2) for name in ("ppo", "grpo", "rloo", "reinforce_pp")),
        (["workflow=online_dpo", *(setting for setting in ONLINE if "kl_coef" not in setting)], "reward_mean", 0.2),
        (["workflow=grpo", *ONLINE, "models.policy.sync_frequency=2"], "reward_mean", 0.2),
        (["workflow=grpo", *ONLINE, *AHEAD, "sampling.tokens_per_round=2", "runtime.refill=true"], "reward_mean", 0.2),
        (["workflow=dpo"], "accuracy", 0.3),
        (["workflow=dpo", "algorithm.dpo_loss=ipo"], "accuracy", 0.3),
        (["workflow=reward_model", "models.reward.path=random:llama"], "accuracy", 0.2),
        (["workflow=sft"], "loss", -1),
    ],
    ids=lambda value: " ".join(item for item in value if item not in ONLINE) if isinstance(value, list) else "",
)
def test_it_learns_on_held_out_prompts(tmp_path, settings, metric, least_gain):
    directory = run(tmp_path, *BRISK, "runtime.num_episode=14", "runtime.eval_episode_interval=14", *settings)
    before, after = (
        figures[f"eval_{metric}"] for figures in (directory.metadata().baseline, directory.metrics.read()[-1])
    )
    assert (after - before) / least_gain > 1, (before, after)


@pytest.mark.slow
def test_adapters_alone_learn(tmp_path):
    """The head is frozen under LoRA, so this model's is wide enough to tell tokens apart."""
    model = save_model(tmp_path / "model", initializer_range=0.3)
    settings = [
        *BRISK,
        *ONLINE,
        *LORA,
        f"models.policy.path={model}",
        # The temporary path seeds the adapters, and a slow draw needs about 25 episodes to level off.
        "runtime.num_episode=30",
        "runtime.eval_episode_interval=30",
    ]
    directory = run(tmp_path / "run", *settings)
    assert directory.metrics.read()[-1]["eval_reward_mean"] > directory.metadata().baseline["eval_reward_mean"] + 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        *(
            ["workflow=" + name]
            for name in ("grpo", "rloo", "reinforce_pp", "online_dpo", "dpo", "sft", "reward_model", "distill")
        ),
        ["workflow=ppo", *LORA],
    ],
    ids=" ".join,
)
def test_it_resumes_bit_for_bit(tmp_path, settings):
    settings = [*settings, "runtime.num_episode=4", "runtime.keep_best=false", "runtime.eval_episode_interval=4"]
    update = "reward_update" if "workflow=reward_model" in settings else "policy_update"
    with pytest.raises(Interrupted):
        run(tmp_path / "broken", *settings, before_step=stop_at(4, update))
    directory = resume(tmp_path / "broken")
    assert outcome_of(directory) == outcome_of(run(tmp_path / "whole", *settings))
    assert computed_twice(directory) == []


def test_an_evaluation_resumes_without_generating_again(tmp_path):
    with pytest.raises(Interrupted):
        run(tmp_path, "workflow=evaluate", "workflow.samples_per_prompt=4", before_step=stop_at(1, "reward", "eval"))
    directory = resume(tmp_path)
    (metrics,) = directory.metrics.read()
    assert metrics["eval_pass_at_1"] <= metrics["eval_pass_at_2"] <= metrics["eval_pass_at_4"]
    assert computed_twice(directory) == []


def test_sft_then_a_reward_model_then_ppo(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tuned = run(tmp_path / "sft", *BRISK, "workflow=sft", "runtime.num_episode=40", "models.policy.optimizer.lr=0.005")
    judge = run(
        tmp_path / "judge",
        *BRISK,
        "workflow=reward_model",
        f"models.reward.path={tuned.export}",
        "runtime.num_episode=8",
    )
    # Cool sampling and small steps leave only what SFT taught: no response is cut, against 94% with an untrained model.
    gently = ["sampling.temperature=0.3", "models.ppo_policy.optimizer.lr=1e-4"]
    models = [f"models.policy.path={tuned.export}", f"models.reward.path={judge.export}"]
    final = run(tmp_path / "ppo", *BRISK, *gently, *models)
    assert mean(row["truncated_fraction"] for row in final.metrics.read()) < 0.2, "SFT taught it where to stop"
    tokenizer, model = (auto.from_pretrained(final.export) for auto in (AutoTokenizer, AutoModelForCausalLM))
    ids = model.generate(**tokenizer("The hill is", return_tensors="pt"), max_new_tokens=8, do_sample=False)
    assert tokenizer.decode(ids[0], skip_special_tokens=True).split()[-1] in ("fine", "good", "warm", "bright")


def test_the_guide_works_as_written(tmp_path, monkeypatch):
    guide = (ROOT / "docs" / "own-stage.md").read_text().partition("## Your own loss")[0]
    files = re.findall(r"`(mine/\S+)`:\n\n```\w+\n(.*?)```", guide, re.DOTALL)
    assert len(files) == 2
    assert sum(text.count("\n") for _, text in files) < 40
    for name, text in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    flag, folder, *overrides = shlex.split(re.search("python -m flows.train (.*)", guide)[1])
    directory = run_config(load_config(overrides, folder))
    assert (flag, directory.path.parent) == ("--config-dir", tmp_path / "outputs")
    assert [0.25 <= row["kept_fraction"] < 0.5 for row in directory.metrics.read()] == [True] * 3
    assert list(directory.path.glob("code/*/best_of.py"))
