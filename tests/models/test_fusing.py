"""A fused kernel runs only where it computes what the layer does. Plain functions stand in for Liger's here.

tests/gpu/test_liger.py runs the real kernels.
"""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from stages.models import fusing, logprobs
from tests.engines.support import assert_close, first_gradients, make, sample_batch, train
from tests.models.tiny import save_tiny

pytestmark = pytest.mark.usefixtures("alone")
ALL = {"norms", "RoPE", "SwiGLU", "head"}


def rms_norm(hidden, weight, epsilon, offset):
    return functional.rms_norm(hidden, weight.shape, weight + offset, epsilon)


def rope(query, key, cos, sin):
    half = cos.shape[-1] // 2
    cos, sin = cos[0, :, :half], sin[0, :, :half]

    def rotated(states):
        first, second, rest = states.tensor_split([half, 2 * half], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)

    return rotated(query), rotated(key)


def cross_entropy(logits, ids, cap, with_gradient):
    with torch.enable_grad():
        leaf = logits.clone().requires_grad_()
        losses = functional.cross_entropy(cap * torch.tanh(leaf / cap) if cap else leaf, ids, reduction="none")
        (gradient,) = torch.autograd.grad(losses.sum(), leaf)
    if with_gradient:
        logits.copy_(gradient)
    return losses.detach()


@pytest.fixture
def kernels(monkeypatch):
    kernels = SimpleNamespace(rms_norm=rms_norm, rope=rope, cross_entropy=cross_entropy)
    kernels.swiglu = lambda gate, up: functional.silu(gate) * up
    monkeypatch.setattr(fusing, "has_liger", lambda device: True)
    for module in (fusing, logprobs):
        monkeypatch.setattr(module, "liger", lambda: kernels)
    return kernels


def fused_in(trainer):
    names = {fusion.name for fusion in fusing.fusions_of(trainer.network.model) if fusion.state == "fused"}
    return names | ({"head"} if trainer.network.logit_transform.fused else set())


def assert_trains_as_the_plain_path(trainer, path):
    plain = make("trainer", path, runtime={"fast_paths": False})
    assert fused_in(plain) == set()
    assert_close(trainer.logprobs(sample_batch(), 0.7), plain.logprobs(sample_batch(), 0.7))
    for one in (trainer, plain):
        train(one, temperature=0.7)
    assert_close(first_gradients(trainer), first_gradients(plain), 1e-4)


@pytest.mark.parametrize(
    ("kind", "plain"),
    [
        ("qwen3", set()),
        ("gemma3_text", {"SwiGLU"}),  # its norms have an offset, and its MLP a GELU
        ("glm4", {"RoPE", "SwiGLU"}),  # its RoPE is interleaved, and one layer makes both inputs of its SwiGLU
        ("gpt_neox", {"norms", "SwiGLU"}),  # it rotates a part of each head
    ],
)
def test_a_model_gets_the_kernels_that_compute_its_layers(tmp_path, kernels, kind, plain):
    save_tiny(tmp_path, kind)
    trainer = make("trainer", tmp_path)
    assert fused_in(trainer) == ALL - plain
    assert_trains_as_the_plain_path(trainer, tmp_path)


def missing(*_):
    raise ImportError("no Triton")


@pytest.mark.parametrize(
    ("name", "function", "wrong"),
    [
        ("norms", "rms_norm", lambda hidden, weight, epsilon, offset: rms_norm(hidden, weight, 2 * epsilon, offset)),
        ("SwiGLU", "swiglu", lambda gate, up: gate * torch.sigmoid(gate.detach()) * up),  # only its gradient is wrong
        ("RoPE", "rope", missing),
        ("head", "cross_entropy", lambda logits, ids, cap, _: cross_entropy(logits, ids, cap, False)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_kernel_is_left_out_with_a_notice(kernels, name, function, wrong):
    setattr(kernels, function, wrong)
    trainer = make("trainer", "random:llama")
    assert fused_in(trainer) == ALL - {name}
    (notice,) = trainer.warnings
    assert f"runs its {name} without Liger's kernel" in notice


def test_an_mlp_that_clamps_its_gate_is_not_fused(kernels, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    def clamping(mlp, hidden):
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(hidden).clamp(max=100)) * mlp.up_proj(hidden))

    monkeypatch.setattr(LlamaMLP, "forward", clamping)
    assert fused_in(make("trainer", "random:llama")) == ALL - {"SwiGLU"}
