"""What lm-eval's process makes of a task's file. One process serves all of these tests."""

import json
import shutil

import pytest
import yaml

from conf.errors import Refusal
from conf.load import load_config
from conf.schema import ModelConfig
from stages.data.benchmarks.benchmark import Benchmark, Harness
from stages.model_files.random_models import random_model
from tests.lm_eval_sets.task_files import CHOICE, ROLLING, WRITING, write_task

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def load(with_lm_eval):
    harness = Harness(120, may_download=False)

    def load(task, *overrides, model="random:llama"):
        return Benchmark(harness, str(task), load_config(["workflow=grpo", *overrides]), ModelConfig(model)).questions

    return load


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        (WRITING | {"generation_kwargs": {"num_beams": 4}}, [], "The task generates with num_beams=4"),
        (WRITING | {"unsafe_code": True}, [], "runs generated code"),
        (WRITING | {"doc_to_image": "start"}, [], "needs images"),
        (CHOICE | {"num_fewshot": 0}, ["lm_eval.num_fewshot=3"], "num_fewshot would do nothing"),
        (CHOICE | {"doc_to_text": "{{missing}}"}, [], "UndefinedError: 'missing'"),
    ],
)
def test_a_task_that_cannot_be_answered_is_refused(load, tmp_path, content, overrides, message):
    with pytest.raises(Refusal, match=message):
        load(write_task(tmp_path, "own", content), *overrides)


def test_a_models_own_repetition_penalty_is_refused_until_it_is_switched_off(load, tmp_path):
    model, task = (
        shutil.copytree(random_model("random:llama"), tmp_path / "model"),
        write_task(tmp_path, "own", WRITING),
    )
    (model / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.1}))
    with pytest.raises(Refusal, match=r"generation_config\.json.*\+lm_eval\.gen_kwargs\.repetition_penalty=1$"):
        load(task, model=str(model))
    assert len(load(task, "+lm_eval.gen_kwargs.repetition_penalty=1", model=str(model)).requests) == 6


def test_a_window_that_overruns_a_table_of_positions_is_refused_with_a_length_that_fits(load, tmp_path):
    task = write_task(tmp_path, "own", ROLLING | {"doc_to_target": "{{text * 40}}"})
    with pytest.raises(Refusal, match=r"Set lm_eval\.max_length=\d+") as refusal:
        load(task, model="random:gpt2")
    assert load(task, str(refusal.value).split()[-1].rstrip("."), model="random:gpt2").requests


def test_a_group_logs_its_own_scores_and_its_members(load, tmp_path):
    for name in ("rota_one", "rota-two"):
        write_task(tmp_path, name, CHOICE)
    group = {"group": "rota_both", "task": ["rota_one", "rota-two"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "both.yaml").write_text(yaml.safe_dump(group))
    questions = load("rota_both", f"lm_eval.include_path={tmp_path}")
    assert {"acc", "acc_stderr", "rota_one_acc", "rota_two_acc_norm_stderr"} <= set(questions.metrics)
    assert load(tmp_path / "both.yaml").fingerprint == questions.fingerprint
    assert not questions.requests["asks_greedy"].any()
    with pytest.raises(Refusal, match=r"no task 'rota_bath'\. Did you mean 'rota_both'"):
        load("rota_bath", f"lm_eval.include_path={tmp_path}")
