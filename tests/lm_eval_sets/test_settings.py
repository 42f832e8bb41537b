"""What is decided, or refused, before lm-eval is imported."""

import importlib.util
from dataclasses import replace

import pytest

from conf.errors import Refusal
from conf.load import load_config
from conf.schema.data import RowLengths
from flows.launch.checks import check_effects, check_run, lacking
from flows.launch.run_data import rating_sets
from flows.plan.compiler.compile import compile_plan
from flows.plan.types import Hardware
from flows.ui.folders import RunsFolder

SET = "+runtime.eval_sets.arc=lm_eval:arc_easy"
ALONE = ["+experiment=tiny", "runtime.eval_data_path=null", SET]
TASKS = ["+tasks.a.data_path=builtin:tiny_train", "runtime.data_path=null"]


def planned(*overrides):
    config = load_config(overrides)
    plan = compile_plan(config, Hardware("cpu"))
    check_run(config, plan, weights="skip")
    check_effects(config, plan)
    return config, plan


@pytest.mark.parametrize(
    ("overrides", "models"),
    [
        (["workflow=grpo"], ["policy", "ppo_policy"]),
        (["workflow=grpo", *TASKS], ["policy", "ppo_policy"]),
        (["workflow=ppo"], ["policy", "ppo_policy"]),
        (["workflow=sft"], ["policy"]),
        (["workflow=dpo"], ["policy"]),
        (["workflow=evaluate"], ["policy", "reference"]),
    ],
)
def test_alone_a_benchmark_is_evaluated_by_the_policy_and_no_reward(overrides, models):
    _, plan = planned(*ALONE, *overrides)
    assert [node.stage.model for node in plan.graphs["eval"].values()] == models


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["workflow=reward_model"], "eval_sets.arc is a task of lm-eval.*no language model"),
        (["workflow=evaluate", "models.reference.path=random:gpt2"], "Set models.reference.path=random:llama"),
        (["workflow=evaluate", "sampling.temperature=0.5"], "sampling.temperature has no effect"),
        (["workflow=evaluate", "data.system_prompt=Hello"], "data.system_prompt has no effect"),
        (["workflow=grpo", "sampling.eval_temperature=0"], "sampling.eval_temperature has no effect"),
        (["workflow=grpo", "runtime.eval_data_path=lm_eval:piqa"], "runtime.eval_data_path cannot hold a task"),
        (["workflow=grpo", "+runtime.eval_sets.b=[lm_eval:piqa,lm_eval:sciq]"], "eval_sets.b cannot hold a task"),
        (["workflow=grpo", "+runtime.eval_sets.arc_2=builtin:tiny_eval"], "would read as those of 'arc'"),
    ],
)
def test_what_cannot_work_is_refused_by_name(overrides, message):
    with pytest.raises(Refusal, match=message):
        planned(*ALONE, *overrides)


def test_lm_evals_settings_need_a_benchmark():
    with pytest.raises(Refusal, match=r"lm_eval\.num_fewshot has no effect"):
        planned("+experiment=tiny", "workflow=grpo", "lm_eval.num_fewshot=5")


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    config, plan = planned(*ALONE, "workflow=grpo")
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "lm_eval" else find(name, *rest)
    )
    (lack,) = lacking(config, plan)
    assert "runtime.eval_sets.arc" in lack
    assert "pip install" in lack


def test_long_requests_take_room_in_the_evaluation_and_none_in_an_update():
    config, _ = planned(*ALONE, "workflow=grpo")
    short, long = (
        compile_plan(replace(config, row_lengths=RowLengths(9, 9, benchmark_sample=tokens)), Hardware("cpu")).estimate
        for tokens in (0, 400)
    )
    for step, part in (("lm_eval_likelihood", "activations"), ("lm_eval_generation", "kv_cache")):
        assert long.peaks["eval"][step].held[part] > 5 * short.peaks["eval"][step].held[part]
    before, after = (one.peaks["train"]["policy_update"].held["activations"] for one in (short, long))
    assert before == after


def test_a_task_file_is_made_absolute_on_a_command_line_and_in_the_ui(tmp_path, monkeypatch):
    (tmp_path / "own.yaml").touch()
    override = "+runtime.eval_sets.own=lm_eval:own.yaml"
    expected = {"own": f"lm_eval:{tmp_path / 'own.yaml'}"}
    assert load_config(["workflow=grpo", RunsFolder(str(tmp_path)).anchored(override)]).runtime.eval_sets == expected
    monkeypatch.chdir(tmp_path)
    assert load_config(["workflow=grpo", override]).runtime.eval_sets == expected


def test_a_benchmark_rates_checkpoints_only_if_it_is_named_or_alone():
    sets = {"eval_sets.rows", "eval_sets.arc"}
    assert rating_sets("eval_reward_mean", sets, ["arc"]) == {"eval_sets.rows"}
    assert rating_sets("eval_arc_acc", sets, ["arc"]) == {"eval_sets.arc"}
