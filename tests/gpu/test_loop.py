"""Whole runs on the pretend GPU, with the device and the engine left to Rota's own detection."""

import json
import subprocess
import sys

import pytest

from flows.store.directory import RunDirectory
from tests.engines.support import save_model
from tests.rollout.support import CODE, TEMPLATE, small_run
from tests.support.processes import ROOT


def run_on_the_pretend_gpu(folder, *overrides, machine=()):
    command = [sys.executable, "-m", "tests.pretend_gpu", *machine, "python", "-m", "tests.gpu.tiny_run"]
    done = subprocess.run([*command, folder, *overrides], cwd=ROOT, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-5000:]
    return RunDirectory(folder)


def assert_ran_on_cuda(directory, dtype, largest_gap):
    plan = json.loads((directory.path / "plan.json").read_text())
    assert plan["hardware"]["device"] == "cuda"
    assert (plan["models"]["policy"]["engine"], plan["models"]["policy"]["dtype"]) == ("sampler", dtype)
    metrics = [row for row in directory.metrics.read() if row["episode"]]
    assert [row["episode"] for row in metrics] == [1, 2, 3]
    assert all(row["policy_grad_norm"] > 0 and row["logprob_gap"] < largest_gap for row in metrics)
    updates = [step for step in directory.steps.read() if step["stage"] == "policy_update"]
    assert min(step["ranks"][0]["device_bytes"] for step in updates) > 0
    assert (directory.export / "model.safetensors").is_file()


def test_tiny_plans_for_cuda_and_runs_to_the_end(tmp_path):
    assert_ran_on_cuda(run_on_the_pretend_gpu(tmp_path), "bf16", 0.01)


@pytest.mark.long
def test_tiny_runs_in_fp32_on_a_gpu_without_bf16(tmp_path):
    assert_ran_on_cuda(run_on_the_pretend_gpu(tmp_path, machine=["--capability", "7.5"]), "fp32", 1e-4)


@pytest.mark.slow
def test_an_agents_grammars_temperatures_and_top_p_are_trained_on_with_cuda(tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=2048)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    settings = [*small_run(model), f"rollout.agent={CODE}/structured.py:parses", "data.max_prompt_tokens=1024"]
    assert_ran_on_cuda(run_on_the_pretend_gpu(tmp_path / "run", *settings, "runtime.num_episode=3"), "bf16", 0.01)
