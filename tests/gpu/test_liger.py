"""Liger's real kernels give the right numbers in Rota's engines. Triton's interpreter runs them, in fp32."""

import pytest

from gpu_check.checks import Check
from tests.support.processes import ROOT

is_installed = (ROOT / ".venv" / "liger" / "installed").exists()
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not is_installed, reason="run `make .venv/liger/installed`")]


@pytest.fixture
def run(runner, new_faults):
    def run(name, **arguments):
        result = runner.run(Check(name, f"tests.gpu.interpreted:{name}", arguments, is_heavy=True))
        assert (result.status, new_faults()) == ("ok", []), f"{result.note}\n{result.details}"
        return result.note

    return run


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"scale": 0.5, "cap": 2.0, "temperature": 0.7},
        {"temperature": [0.5, 1.0, 2.0, 0.7, 1.0, 1.5], "has_sets": True},
    ],
    ids=["plain", "capped", "sets"],
)
def test_the_fused_head_equals_autograd(run, arguments):
    run("the_head", **arguments)


def test_the_inputs_that_swiglu_has_overwritten_cannot_be_used_again(run):
    assert "modified by an inplace operation" in run("a_second_backward_pass")


def test_fused_layers_train_and_sample_as_transformers_does(run):
    run("against_transformers", family="qwen3")


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gemma2", {}), ("llama", {"zero_stage": 3, "gradient_checkpointing": True, "lora": {"rank": 4}})],
    ids=["gemma2", "llama with ZeRO-3, recomputation and LoRA"],
)
def test_the_check_of_a_gpu_passes(run, family, settings):
    run("the_check", family=family, **settings)
