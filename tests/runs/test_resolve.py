"""`resolve` changes nothing, and nothing can change what it returns."""

import pickle
import shutil
from copy import deepcopy
from dataclasses import FrozenInstanceError
from functools import reduce

import pytest

from conf.load import load_config
from conf.schema.setting import frozen, values_of
from flows.launch import prepare as preparing
from flows.launch.launcher import config_for
from flows.launch.resolve import inherit, resolve
from flows.store.continuity import StoredRun
from tests.fixtures.make_run import SETTINGS
from tests.runs.test_upgrade import FIRST_FORMAT
from tests.support.in_process import tiny


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def member(section, name):
    return section[name] if isinstance(section, dict) else getattr(section, name)


def test_resolving_a_steered_run_changes_neither_its_arguments_nor_its_directory(tmp_path):
    folder = shutil.copytree(FIRST_FORMAT, tmp_path / "run")
    settings = tiny(folder, *SETTINGS)
    settings.runtime.allow_changes, settings.runtime.num_data_epochs, settings.algorithm.gae_lambda = True, 1, 0.5
    stored, files, given = StoredRun.find(settings), contents(folder), deepcopy(settings)
    run = resolve(settings, stored)
    assert [list(change.settings) for change in run.new_changes] == [["algorithm.gae_lambda"]]
    assert (run.config.data.train_on, settings.data.train_on) == ("last", "auto")
    assert run.config.runtime.num_episode != settings.runtime.num_episode
    assert (settings, stored, contents(folder)) == (given, StoredRun.find(given), files)

    for config in (run.config, run.settings, pickle.loads(pickle.dumps(run.config))):
        for key, value in values_of(config).items():
            *parents, name = key.split(".")
            with pytest.raises(FrozenInstanceError):
                setattr(reduce(member, parents, config), name, value)
    with pytest.raises(FrozenInstanceError):
        run.plan.models["policy"].spec.settings.num_gpu = 2
    settings.sampling.stop.append("the caller's own object is not frozen, and not shared")
    assert run.config.sampling.stop == []


def test_work_that_was_stored_while_a_launch_resolved_is_continued(tmp_path, monkeypatch):
    def resolve_while_another_launch_works(*arguments):
        run = resolve(*arguments)
        if not tmp_path.joinpath("run.json").exists():
            shutil.copytree(FIRST_FORMAT, tmp_path, dirs_exist_ok=True)
        return run

    monkeypatch.setattr(preparing, "resolve", resolve_while_another_launch_works)
    with preparing.prepare(tiny(tmp_path, *SETTINGS)) as run:
        assert run.directory.metadata().first_settings_version == 1


def test_frozen_lists_and_mappings_refuse_changes_and_a_copy_takes_them():
    config = frozen(load_config(["+experiment=tiny"]))
    for change in (config.models.clear, config.algorithm.rewards.clear, config.sampling.stop.clear):
        with pytest.raises(FrozenInstanceError):
            change()
    own = deepcopy(config)
    own.models["policy"].num_gpu = 2
    own.sampling.stop.append("a")
    assert (config.models["policy"].num_gpu, config.sampling.stop) == (1, [])
    with pytest.raises(AttributeError, match="no setting 'num_episodes'"):
        own.runtime.num_episodes = 2


@pytest.mark.parametrize(("temperature", "heeds_requests"), [(None, True), (0.5, False), (1.0, False)])
def test_a_temperature_that_a_program_assigns_wins_over_an_agents(temperature, heeds_requests):
    config = load_config(["+experiment=tiny"])
    config.rollout.agent = shutil.which
    if temperature:
        config.sampling.temperature = temperature
    assert inherit(config_for(config, None, None, None), None).rollout.request_temperature == heeds_requests
    assert (config.rollout.agent, config.rollout.request_temperature) == (shutil.which, True)
