"""What a server on a GPU would be started with, as far as a machine without one can check it."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from conf.errors import Refusal
from conf.load import load_config
from conf.schema import Config, ModelConfig
from conf.schema.sglang import SglangConfig
from flows.plan.hardware import plan_for
from stages.backends.sglang import handoff, interpreter
from stages.backends.sglang.interpreter import check_compilers
from stages.backends.sglang.server import server_environment, server_flags
from stages.engines.base import ModelSpec, RankContext
from stages.engines.settings import EngineSettings
from stages.metrics.counters import PeakMemory
from stages.model_files.folders import model_folder
from tests.engines.test_sglang import PYTHON, needs_sglang

PARSE = """
import argparse, json, sys
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
print(json.dumps([vars(parser.parse_args(flags)) for flags in json.loads(sys.argv[1])], default=str))
"""


def policy_of(experiment, *overrides):
    config = load_config([f"+experiment={experiment}", *overrides])
    placed = plan_for(config).models["policy"]
    return placed.spec, RankContext(EngineSettings.of(config), Path(), "cuda", world_size=placed.ranks)


@needs_sglang
@pytest.mark.slow
def test_sglangs_parser_takes_the_flags_of_the_gpu_experiments():
    cases = [["gsm8k"], ["llama8b"], ["llama70b"], ["gsm8k", "models.policy.sync_frequency=2"]]
    cases += [
        ["gsm8k", "models.ppo_policy.lora.rank=8"],
        ["qwen3_moe", "algorithm.replay_routing=true", "models.policy.expert_model_parallel_size=4"],
    ]
    cases += [["long_context"]]
    flags = [server_flags(*policy_of(*case), Path("model")) for case in cases]
    parsed = json.loads(subprocess.check_output([PYTHON, "-c", PARSE, json.dumps(flags)]).splitlines()[-1])
    names = ("tp_size", "max_running_requests", "cuda_graph_max_bs_decode", "max_total_tokens", "mem_fraction_static")
    assert [[arguments[name] for name in names] for arguments in parsed[:3]] == [
        [1, 512, 512, 512 * 1024, 0.5],
        [1, 64, 64, 64 * 2048, 0.4],
        [8, 256, 256, 256 * 2048, 0.5],
    ]
    assert all(arguments["enable_memory_saver"] and arguments["disable_prefill_cuda_graph"] for arguments in parsed)
    backs_up = [arguments["enable_weights_cpu_backup"] for arguments in parsed]
    assert backs_up == [False, False, False, True, True, False, False]
    adapters, experts = parsed[4:6]
    assert (adapters["enable_lora"], adapters["max_lora_rank"], len(adapters["lora_target_modules"])) == (True, 8, 4)
    assert (experts["tp_size"], experts["ep_size"], experts["enable_return_routed_experts"]) == (4, 4, True)


@pytest.mark.parametrize(("offload", "released"), [("auto", True), ("never", False)])
def test_graphs_are_released_only_where_prefill_graphs_are_off(offload, released):
    spec, rank_context = policy_of("gsm8k", f"runtime.offload={offload}")
    assert ("SGLANG_MEMORY_SAVER_CUDA_GRAPH" in server_environment(spec, rank_context)) == released
    assert ("--disable-prefill-cuda-graph" in server_flags(spec, rank_context, Path())) == released


def test_the_servers_library_path_ends_with_its_interpreters_cuda_runtime(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    folder = next(tmp_path.glob("lib/*/site-packages")) / "nvidia" / "cu13" / "lib"
    folder.mkdir(parents=True)
    (folder / "libcudart.so.13").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", "/the/users/own")
    spec = ModelSpec("policy", ModelConfig(sglang=SglangConfig(str(tmp_path / "bin" / "python"))), "sglang")
    assert (
        server_environment(spec, RankContext(EngineSettings.of(Config()), Path(), "cuda"))["LD_LIBRARY_PATH"]
        == f"/the/users/own:{folder}"
    )


def test_a_missing_compiler_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(interpreter, "DEFAULT_NVCC", str(tmp_path / "absent" / "nvcc"))
    environment = {"PATH": str(tmp_path)}
    for program, advice in (("nvcc", "CUDA 13 toolkit"), ("c++", "CXX")):
        with pytest.raises(Refusal, match=advice):
            check_compilers(environment)
        (tmp_path / program).touch(mode=0o755)
    check_compilers(environment)
    with pytest.raises(Refusal, match="elsewhere/bin/nvcc"):
        check_compilers(environment | {"CUDA_HOME": str(tmp_path / "elsewhere")})


@pytest.mark.parametrize("flag", ["--tp-size=2", "--port", "--dp"])
def test_a_flag_that_would_undo_the_plan_is_refused(flag):
    with pytest.raises(Refusal, match=flag.partition("=")[0]):
        policy_of("gsm8k", f"models.policy.sglang.args=['{flag}']")


def test_falling_back_from_ipc_is_warned_of_with_its_cause(monkeypatch):
    monkeypatch.setattr(handoff, "check_sglang", lambda _: "1.0.0")
    spec, rank_context = (
        ModelSpec("policy", ModelConfig(), "sglang"),
        RankContext(EngineSettings.of(Config()), Path(), "cuda"),
    )
    (warning,) = handoff.Handoff(spec, rank_context, model_folder("random:llama"), None).warnings
    assert "the server has torch 1.0.0" in warning
    assert not handoff.Handoff(spec, replace(rank_context, device="cpu"), model_folder("random:llama"), None).warnings


def test_the_devices_peak_has_other_processes_and_the_cache_that_torch_gave_back(monkeypatch):
    readings = {"mem_get_info": (30, 80), "max_memory_reserved": 12, "memory_reserved": 5}
    for name, reading in readings.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=reading))
    assert (PeakMemory("cuda").read_device(), PeakMemory("cpu").read_device()) == (57, 0)
