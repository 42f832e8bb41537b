"""A dict of settings, rows as data and a function as reward, and runs that outlive the program that began them."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from conf.errors import Refusal
from conf.load import load_config
from flows.launch import launcher
from flows.launch.launcher import config_for
from flows.store.samples import read_samples
from stages.data.dataset import load_dataset
from stages.rewards.text import length_reward
from stages.user_code import import_object
from tests.support.in_process import resume, run_config
from tests.support.processes import ROOT

ROWS = [{"prompt": [{"role": "user", "content": f"Say {number}"}], "number": number} for number in range(4)]
PROGRAM = """
import sys
import helper
from flows.launch.launcher import config_for
from tests.support.in_process import run_config

def make(scale):
    return lambda completions, number, **kwargs: [scale * helper.twice(one) for one in number]

settings = {"experiment": "tiny", "workflow": "rloo", "workflow.samples_per_prompt": 2, "sampling.max_new_tokens": 2,
            "runtime": {"output_dir": sys.argv[1], "num_episode": 1, "sample_per_episode": 8, "offload": "never"}}
rows = [{"prompt": f"Say {number}", "number": number} for number in range(4)]
run_config(config_for(settings, rows, rows[:2], make(10)))
"""


def rows_of(config):
    data = load_dataset(config, None)
    return [(example.prompt, example.row) for example in data.examples(range(len(data)))]


def test_a_dict_nested_or_dotted_is_the_same_as_overrides(tmp_path):
    typed = ["+experiment=tiny", "workflow=grpo", "models.ppo_policy.optimizer.lr=0.5", "+models.short.function=length"]
    typed += ["+models.short.call.args={target: 3}", "algorithm.rewards={short: 2}", f"runtime.output_dir={tmp_path}"]
    settings = {
        "experiment": "tiny",
        "workflow": "grpo",
        "models": {
            "ppo_policy.optimizer": {"lr": np.float64(0.5)},
            "short": {"call.args": {"target": 3}, "function": "length"},
        },
        "algorithm.rewards": {"short": 2},
        "runtime.output_dir": tmp_path,
    }
    assert load_config(settings) == load_config(typed) == load_config(["runtime.seed=0", settings])


def test_rows_a_dataset_and_a_data_frame_read_alike():
    import datasets

    expected = [(row["prompt"], {"number": row["number"]}) for row in ROWS]
    table = datasets.Dataset.from_list(ROWS)
    for data in (ROWS, table, table.with_format("numpy"), table.to_pandas()):
        assert rows_of(load_config({"runtime.data_path": data})) == expected
    assert rows_of(config_for({}, table.select([2, 0]), None, None)) == [expected[2], expected[0]]
    assert rows_of(config_for({}, ["Hi", "Ho"], None, None)) == [("Hi", {}), ("Ho", {})]


def test_paths_with_spaces_are_not_taken_for_prompts():
    paths = ["my data/*", "old data/a.jsonl"]
    assert config_for({"runtime.data_path": paths}, None, paths, None).runtime.eval_data_path == paths
    assert load_config({"runtime.data_path": paths}).runtime.data_path == paths
    assert len(rows_of(load_config({"runtime.data_path": ["Open a.csv", "Say hello"]}))) == 2


@pytest.mark.slow
def test_the_example_of_the_docs_runs_and_shows_its_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launcher, "_launch", lambda config, watchdog: run_config(config).path)
    names = {"__name__": "__main__"}
    exec((ROOT / "docs" / "python.md").read_text().split("```")[1].removeprefix("python"), names)
    samples = read_samples(names["run_dir"], "train", 2)
    assert [one["score"] for one in samples] == pytest.approx([-len(one["response"]) / 100 for one in samples])
    assert len(samples) == 16
    assert "episode 2/2" in capsys.readouterr().err


def test_a_config_may_hold_the_objects_and_stays_as_it_is():
    config = load_config(["+experiment=tiny"])
    config.runtime.data_path, config.models["reward"].function = ROWS, length_reward
    own = config_for(config, None, None, None)
    assert (len(rows_of(own)), own.models["reward"].function) == (4, "stages.rewards.text:length_reward")
    assert (config.runtime.data_path, config.models["reward"].function) == (ROWS, length_reward)


def test_several_rewards_are_summed_under_their_names():
    rewards = [length_reward, lambda prompt, response, row: 7]
    config = config_for({"experiment": "tiny", "algorithm.rewards": {"length_reward": 0.5}}, None, None, rewards)
    assert config.workflow.stages["reward"].sum_of == {"length_reward": 0.5, "reward_2": 1}
    assert import_object(config.models["reward_2"].function)("", "", {}) == 7
    config = config_for({"experiment": "tiny", "models.reward.function": "format"}, None, None, [length_reward])
    assert config.workflow.stages["reward"].sum_of == {"length_reward": 1, "reward": 1}


def holds_a_lock():
    lock = threading.Lock()
    return lambda prompt, response, row: lock.locked()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"models": {"polcy": {"num_gpu": 2}}}, "Did you mean 'policy'"),
        ({"runtime": {"num_episodes": 2}}, "Did you mean 'num_episode'"),
        ({"runtime.data_path": {"train": ROWS}}, "Choose a split"),
        ({"runtime.data_path": iter(ROWS)}, "a list of rows or a Dataset"),
        ({"runtime.data_path": [{"prompt": "a"}, {"prompt": {1}}]}, r"data_path\[1\] cannot be stored: a set"),
        ({"models.reward.function": holds_a_lock()}, "(?s)cannot be pickled.*file.py:name"),
        ({"models.policy.path": object()}, "models.policy.path cannot be"),
    ],
)
def test_what_cannot_be_a_setting_is_refused(settings, cause):
    with pytest.raises(Refusal, match=cause):
        load_config(settings)


@pytest.mark.slow
def test_a_programs_run_resumes_from_its_directory_alone(tmp_path, warned):
    home = tmp_path / "program"
    home.mkdir()
    (home / "helper.py").write_text("def twice(number): return 2 * number\n")
    (home / "main.py").write_text(PROGRAM)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "main.py", tmp_path / "run"], cwd=home, env=environment, check=True)
    home.rename(tmp_path / "gone")
    moved = (tmp_path / "run").rename(tmp_path / "moved")

    directory = resume(moved, "runtime.num_episode=2")

    samples = read_samples(moved, "train", 2) + read_samples(moved, "eval", 2)
    assert [sample["score"] for sample in samples] == [20 * sample["row"]["number"] for sample in samples]
    assert (len(samples), directory.metadata().changes, warned()) == (8 + 4, [], "")
    next(Path(moved, "code", "from-python").rglob("data_path.jsonl")).write_text("")
    Path(directory.settings()["runtime"]["data_path"]).unlink()
    with pytest.raises(Refusal, match=r"runtime\.data_path was handed over by a program"):
        resume(moved, "runtime.num_episode=3")
