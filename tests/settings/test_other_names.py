"""TRL's and verl's names for settings: one source for the refusals and for docs/migrating.md."""

import inspect
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from conf.errors import Refusal
from conf.keys import flattened, kind_of
from conf.load import load_config
from conf.other_names import NAMES, tables
from flows.launch.arguments import config_from_arguments
from tests.support.processes import ROOT

ROWS = [name for names in NAMES.values() for name in names]


def test_the_docs_have_the_current_tables():
    assert tables() in (ROOT / "docs" / "migrating.md").read_text(), "paste the output of: python -m conf.other_names"


def test_each_answer_is_a_setting_and_no_other_name_is_one():
    assert [row.rota for row in ROWS if row.rota not in ("", "workflow") and kind_of(row.rota) != "setting"] == []
    assert [name for row in ROWS for name in f"{row.trl} {row.verl}".split() if kind_of(name)] == []


def test_verl_has_each_of_its_names():
    file = Path(sys.prefix, "peers", "verl", "trainer", "config", "_generated_ppo_trainer.yaml")
    known = {key for key, _ in flattened(yaml.safe_load(file.read_text()))}
    assert [name for row in ROWS for name in row.verl.split() if name not in known] == []


@pytest.mark.slow
def test_trl_has_each_of_its_names():
    from trl import DPOConfig, GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, SFTConfig

    known = {
        item.name for kind in (DPOConfig, GRPOConfig, ModelConfig, ScriptArguments, SFTConfig) for item in fields(kind)
    }
    known |= set(inspect.signature(GRPOTrainer).parameters)
    assert {name for row in ROWS for name in row.trl.split()} <= known


@pytest.mark.parametrize(
    ("overrides", "answer"),
    [
        (["beta=0.1"], "TRL's name, which in Rota is algorithm.kl_coef"),
        (["workflow=dpo", "algorithm.beta=0.1"], "is algorithm.dpo_beta"),
        (["+learning_rate=1e-5"], "is models.ppo_policy.optimizer.lr"),
        (["workflow=sft", "learning_rate=1e-5"], "is models.policy.optimizer.lr"),
        (["models.ppo_value.optimizer.learning_rate=1e-5"], "is models.ppo_value.optimizer.lr"),
        ({"num_generations": 4}, "is workflow.samples_per_prompt"),
        (
            ["actor_rollout_ref.actor.optim.lr=1e-6", "data.train_batch_size=8"],
            r"(?s)optimizer.lr.*verl counts prompts",
        ),
        ({"trainer": {"val_only": True}}, "flows.evaluate"),
    ],
)
def test_another_systems_name_is_answered_with_rotas(overrides, answer):
    with pytest.raises(Refusal, match=answer):
        load_config(overrides)


def test_also_in_a_file_and_as_a_flag(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("actor_rollout_ref: {rollout: {n: 4}}")
    with pytest.raises(Refusal, match=r"is workflow\.samples_per_prompt"):
        load_config(config_path=str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["flows.grpo", "--max_completion_length", "64"])
    with pytest.raises(Refusal, match=r"is sampling\.max_new_tokens"):
        config_from_arguments("flows.grpo", None, "grpo")
