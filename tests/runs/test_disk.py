"""A launch compares what the run will write with the free space."""

import shutil

import pytest

from conf.errors import Refusal
from conf.load import load_config
from flows.launch.checks import disk_shortfalls
from flows.plan.hardware import plan_for
from tests.support.in_process import resume, run

GIB = 2**30
SFT = ["workflow=sft", "runtime.eval_data_path=null", "runtime.offload=never", "runtime.save_episode_interval=1"]


@pytest.fixture
def leave_free(monkeypatch):
    usage = shutil.disk_usage(".")
    return lambda size: monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=size))


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


def test_a_run_is_refused_just_where_its_checkpoints_would_not_fit(tmp_path, leave_free):
    settings = [*SFT, "runtime.num_episode=3", "runtime.keep_checkpoints=2"]
    run(tmp_path / "measured", *settings)
    checkpoint = stored_bytes(tmp_path / "measured" / "checkpoints") / 2

    leave_free(2.8 * checkpoint)  # a third is written before the first is removed
    with pytest.raises(Refusal, match=r"(?s)checkpoints .*runtime.keep_checkpoints.*plan.require_fit=false"):
        run(tmp_path / "refused", *settings)
    assert not (tmp_path / "refused").exists()
    run(tmp_path / "insisted", *settings, "plan.require_fit=false")
    run(tmp_path / "shorter", *settings, "runtime.num_episode=1")
    leave_free(1.2 * checkpoint)  # a resume has two of its three already
    resume(tmp_path / "measured", "runtime.num_episode=4")


@pytest.mark.parametrize(
    ("experiment", "too_little", "enough", "named"),
    [
        ("gsm8k", 60, 80, "checkpoints 69.0 GiB"),
        ("lora_24gb", 10, 40, "downloads 14.2 GiB"),
        ("llama70b", 6000, 7000, "checkpoints"),
    ],
)
def test_the_gpu_experiments_name_what_takes_the_room(
    tmp_path, monkeypatch, leave_free, experiment, too_little, enough, named
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    config = load_config([f"+experiment={experiment}", f"runtime.output_dir={tmp_path}/run"])
    plan = plan_for(config)
    leave_free(too_little * GIB)
    (shortfall,) = disk_shortfalls(config, plan)
    assert named in shortfall
    leave_free(enough * GIB)
    assert not list(disk_shortfalls(config, plan))
