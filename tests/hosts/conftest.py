"""Runs on hosts in network namespaces. All are long."""

import json
import random

import pytest

from flows.report.history import History
from flows.store.directory import RunDirectory
from tests.support.namespaces import Hosts


@pytest.fixture(scope="session")
def unshared(tmp_path_factory):
    """A folder whose files the last host does not see."""
    return tmp_path_factory.mktemp("unshared")


@pytest.fixture(scope="session")
def three_hosts(unshared):
    with Hosts(3) as hosts:
        hosts.start_ray(cpus=1, hidden={2: unshared})
        yield hosts


@pytest.fixture
def hosts(three_hosts):
    yield three_hosts
    three_hosts.filter()


@pytest.fixture(scope="session")
def train(three_hosts):
    three_hosts.start_prefect()

    def run(folder, *settings, meanwhile=lambda command: None):
        settings = [f"runtime.output_dir={folder}", "report.tensorboard=false", *settings]
        with three_hosts.rota("train", *settings, log=folder.with_suffix(".log")) as command:
            meanwhile(command)
            assert command.status() == 0, command.output
        return History(RunDirectory(folder)), command.output

    return run


@pytest.fixture
def supervised(tmp_path):
    """The settings of a small SFT run, whose ranks get samples of one length, or with `uneven` one long among short."""

    def settings(ranks, uneven=False):
        data, letters = tmp_path / "samples.jsonl", random.Random(0)
        lengths = [1500, *[40] * (2 * ranks - 1)] if uneven else [300] * 4 * ranks
        rows = [
            {"prompt": f"{n}:", "completion": "".join(letters.choices("abc ", k=size))}
            for n, size in enumerate(lengths)
        ]
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return [
            *("+experiment=tiny", "workflow=sft", f"models.policy.num_gpu={ranks}"),
            *(f"runtime.data_path={data}", "runtime.eval_data_path=null", "data.max_prompt_tokens=1600"),
            *(f"runtime.sample_per_episode={len(rows)}", "runtime.train_global_batch_size=null"),
            *("runtime.num_episode=6", "runtime.num_training_epoch=4", "runtime.save_episode_interval=100"),
        ]

    return settings
