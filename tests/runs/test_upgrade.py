"""A stored run keeps the defaults that it began with."""

import json
import shutil
from pathlib import Path

import pytest

from conf.errors import Refusal
from conf.load import load_config, reload_config
from conf.secrets import public_settings
from flows.launch.resuming import resumed_config
from flows.store import checksums
from flows.store.directory import RunDirectory
from flows.store.metadata import Metadata, Pins
from flows.store.upgrade import seed_names, upgrade_settings
from tests.fixtures.make_run import SETTINGS
from tests.support.in_process import fork, resume, run, tiny

FIRST_FORMAT = Path(__file__).parents[1] / "fixtures" / "run-format-1"


def defaults_of(directory):
    config = resumed_config(str(directory.path))
    return config.data.overlong, config.data.train_on, config.rollout.limit_reward


def test_the_first_command_goes_on_with_a_run_of_version_1_and_so_do_its_forks(tmp_path):
    folder = shutil.copytree(FIRST_FORMAT, tmp_path / "run")
    run(folder, *SETTINGS)
    directory = run(folder, *SETTINGS, "runtime.num_episode=4")
    assert (defaults_of(directory), directory.metadata().changes) == (("drop", "last", 0.0), [])
    assert directory.metadata().pinned.first_paths["ppo_value"] == "random:gpt2"
    assert defaults_of(fork(folder, tmp_path / "fork", None, "runtime.num_episode=5")) == ("drop", "last", 0.0)


def test_a_new_run_is_not_given_what_its_first_command_typed(tmp_path):
    run(tmp_path, "workflow=sft", "runtime.num_episode=1", "data.train_on=last")
    with pytest.raises(Refusal, match=r"data\.train_on"):
        run(tmp_path, "workflow=sft", "runtime.num_episode=2")
    assert len(resume(tmp_path, "runtime.num_episode=2").metrics.read()) == 2


@pytest.mark.parametrize(
    ("workflow", "stored", "meant"),
    [
        ("grpo", (1024, None), (1024, None)),
        ("sft", (1024, None), (1024, 1280)),
        ("dpo", (64, None), (64, 320)),
        ("sft", (1024, 4096), (None, 4096)),
        ("sft", (1023, 4096), (1023, 4096)),
    ],
)
def test_the_row_limits_of_version_1_mean_what_they_meant(workflow, stored, meant):
    settings = public_settings(load_config([f"workflow={workflow}"]))
    settings["data"] |= dict(zip(("max_prompt_tokens", "max_tokens"), stored, strict=True))
    upgrade_settings(settings, Metadata())
    data = reload_config(settings).data
    assert (data.max_prompt_tokens, data.max_tokens) == meant


def test_only_a_run_of_version_1_is_seeded_by_a_path(tmp_path):
    stored = tiny(tmp_path, "models.policy.path=/models/moved")
    assert seed_names(stored, Pins())["ppo_policy"] == "/models/moved"
    assert seed_names(stored, Pins(first_paths={"ppo_policy": "/models/first"})) == {"ppo_policy": "/models/first"}
    assert seed_names(stored, Pins(first_paths={})) == seed_names(None, Pins()) == {}


def test_metadata_keeps_unknown_keys_and_stores_no_null_that_an_earlier_release_would_take_for_a_value(tmp_path):
    checksums.write_json(tmp_path / "run.json", {"format": 1, "later": [1], "changes": [{"episode": 2, "why": "new"}]})
    directory = RunDirectory(tmp_path)
    directory.record_metadata(rows=3)
    stored = json.loads((tmp_path / "run.json").read_text())
    assert (stored["later"], stored["rows"], stored["first_settings_version"]) == ([1], 3, 1)
    assert not {"baseline", "settings", "settings_version", "export_files"} & set(stored)
    assert not {"template_time", "first_paths"} & set(stored["pinned"])
    assert directory.metadata().changes[0].episode == 2


@pytest.mark.parametrize(("address", "nodes"), [("auto", "driver"), (None, None)])
def test_a_run_that_began_on_a_cluster_keeps_its_rollouts_on_the_driver(address, nodes):
    settings = {"runtime": {}, "cluster": {"address": address}, "rollout": {"tools": ["tools.py:add"]}}
    upgrade_settings(settings, Metadata())
    assert settings["rollout"].get("nodes") == nodes
