"""Hydra's flags, groups of one's own, and `load_config` inside a Hydra program."""

import subprocess
import sys

import pytest
import yaml

from conf.errors import Refusal
from conf.load import load_config
from conf.loading.compose import Sources
from conf.sweep import load_sweep
from flows.launch.arguments import config_from_arguments

LR = "models.ppo_policy.optimizer.lr"
FILES = {
    "config.yaml": "defaults: [{workflow: grpo}, {model: small}, _self_]\nlr: 3e-5\nruntime: {seed: 4}\nsampling:\n"
    "models: {policy: {path: '${model.name}'}, ppo_policy: {optimizer: {lr: '${lr}'}}}",
    "other.yml": "defaults: [{experiment: tiny}, _self_]\nruntime: {num_episode: 9}",
    "model/small.yaml": "name: mine/small",
    "model/large.yaml": "name: mine/large",
    "algorithm/dapo.yaml": "clip_ratio_high: 0.28",
    "optim/fast.yaml": "lr: 0.1",
    "extra/seeded.yaml": "# @package _global_\nruntime: {seed: 8}",
    "extra/short.yaml": "# @package _global_\nsampling: {max_new_tokens: 3}",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "conf" / name).write_text(text)
    return str(tmp_path / "conf")


@pytest.fixture
def command(monkeypatch):
    def parse(*arguments):
        monkeypatch.setattr(sys, "argv", ["flows.train", *arguments])
        return config_from_arguments("flows.train", None)

    return parse


def test_a_primary_file_with_groups_and_keys_of_its_own(folder, command):
    config = command("--config-path", folder, "--config-name", "config")
    assert (config.workflow.name, config.runtime.seed, config.models["reference"].path) == ("grpo", 4, "mine/small")
    assert config == command("-cp", folder) == command("-cn", f"{folder}/config.yaml")
    config = command("-cp", folder, "model=large", "lr=0.5", "workflow=rloo")
    assert (config.models["policy"].path, config.models["ppo_policy"].optimizer.lr) == ("mine/large", 0.5)
    assert config.workflow.name == "rloo"


def test_a_primary_file_may_build_on_an_experiment(folder, command):
    config = command("-cd", folder, "-cn", "other")
    assert (config.runtime.num_episode, config.models["policy"].path) == (9, "random:llama")
    assert command("-cd", folder, "-cn", "other", "+experiment=grpo").workflow.name == "grpo"


def test_own_groups_are_chosen_with_or_without_a_plus(folder):
    choices = ["algorithm=dapo", "+optim@models.ppo_policy.optimizer=fast", "+extra=[seeded,short]"]
    config = load_config(choices, folder)
    assert (config.algorithm.clip_ratio_high, config.models["ppo_policy"].optimizer.lr) == (0.28, 0.1)
    assert (config.runtime.seed, config.sampling.max_new_tokens) == (8, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-cn", "othr"], "Did you mean 'other'"),
        (["-cn", "tiny"], r"\+experiment=tiny"),
        (["model=larg"], "no model 'larg'. Did you mean 'large'"),
        (["model.nam=x"], "Did you mean 'model.name'"),
        (["+optim=fast"], "no setting 'optim'"),
        (["-m", "runtime.seed=1,2"], "--multirun is for the commands that run"),
    ],
)
def test_what_the_files_lack_is_refused(folder, command, arguments, cause):
    with pytest.raises(Refusal, match=cause):
        command("-cp", folder, *arguments)


def test_cfg_job_prints_settings_that_load_again_and_no_secret(tmp_path, command, capsys):
    given = ["+experiment=tiny", "workflow=rloo"]
    with pytest.raises(SystemExit, match="0"):
        command(*given, "--cfg", "job")
    (tmp_path / "saved.yaml").write_text(capsys.readouterr().out)
    changes = ["models.policy.path=another", "algorithm.kl_coef=0"]
    assert command("-cn", str(tmp_path / "saved"), *changes) == load_config(given + changes)
    with pytest.raises(SystemExit, match="0"):
        command(*given, "+network.env.HF_TOKEN=typed-on-the-line", "--cfg", "job", "--resolve")
    printed = yaml.safe_load(capsys.readouterr().out)
    assert printed["models"]["reference"]["path"] == "random:llama"
    assert printed["network"]["env"] == {"HF_TOKEN": "<redacted>"}


def test_load_config_inside_a_hydra_program_leaves_that_programs_hydra_as_it_was(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "app.yaml").write_text("n: 5\nrota: {experiment: tiny, runtime: {seed: '${n}'}}")
    (tmp_path / "app.py").write_text(
        "import hydra, flows\n"
        "hydra.core.config_store.ConfigStore.instance().store('config', {'unrelated': 1})\n"
        "@hydra.main(config_path='conf', config_name='app', version_base='1.2')\n"
        "def main(cfg):\n"
        "    print(flows.load_config(cfg.rota).runtime.seed, hydra.compose('app').n, hydra.version.getbase())\n"
        "main()\n"
    )
    done = subprocess.run([sys.executable, "app.py", "n=6"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "6 5 1.2\n", done.stderr


def test_a_sweep_is_every_combination_named_by_its_values(folder):
    points = load_sweep(
        [f"{LR}=1e-5,2e-5", "runtime.colocation=[[policy,reference]]", "runtime.seed=range(2)"], Sources(), None
    )
    assert [point.name for point in points] == [f"lr-{lr}_seed-{seed}" for lr in (1e-5, 2e-5) for seed in (0, 1)]
    assert (points[2].config.models["ppo_policy"].optimizer.lr, points[2].config.runtime.seed) == (2e-5, 0)
    points = load_sweep(["model=glob(*)"], Sources(config_path=folder), None)
    assert [point.config.models["policy"].path for point in points] == ["mine/large", "mine/small"]


def test_values_that_are_no_file_names_give_distinct_directories():
    points = load_sweep(["data.system_prompt=../é,../è", "data.prompt_template='{prompt}, then'"], Sources(), None)
    assert [point.config.data.system_prompt for point in points] == ["../é", "../è"]
    assert len({point.name for point in points}) == 2
    assert not any("/" in point.name for point in points)


def test_a_file_may_hold_the_sweep(tmp_path):
    (tmp_path / "config.yaml").write_text("hydra: {sweep: {dir: /runs}, sweeper: {params: {runtime.seed: '1,2'}}}")
    points = load_sweep([], Sources(config_path=str(tmp_path)), None)
    assert [(one.config.runtime.seed, one.config.runtime.output_dir) for one in points] == [(1, "/runs"), (2, "/runs")]
    with pytest.raises(Refusal, match="Add --multirun"):
        load_config(config_path=str(tmp_path))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ([f"{LR}=1e-5,-1"], f"At {LR}=-1: .* at least|above"),
        (["runtime.seed=range(1000000000)"], "limit is 1,000"),
        ([f"{LR}=interval(0,1)"], "no end of values"),
        (["runtime.seed=1,1"], "twice"),
        (["workflow=glob(nothing*)"], "sweeps over nothing"),
    ],
)
def test_a_bad_sweep_is_refused(overrides, cause):
    with pytest.raises(Refusal, match=cause):
        load_sweep(overrides, Sources(), None)


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("runtime.eval_sets=[a.jsonl]", r"eval_sets\.NAME=VALUE"),
        ("runtime.eval_sets=a.jsonl", "NAME=VALUE"),
        ("sampling.stop=[</answer>]", "quotes"),
    ],
)
def test_a_list_or_mapping_in_the_wrong_form_is_answered_with_the_right_one(override, advice):
    with pytest.raises(Refusal, match=advice):
        load_config(["+experiment=tiny", override])
