"""Liger's real kernels in Triton's interpreter. A rank on the pretend GPU calls these functions by name."""

import os
import sys
from functools import cache
from unittest import mock

import numpy as np
import torch

from gpu_check.on_gpu import engines, work
from gpu_check.on_gpu.comparing import Reference, Tolerances
from gpu_check.on_gpu.models import load_engine, save_model
from stages.distributed.process_group import load_deepspeed
from stages.engines.allowed import TokenSet
from stages.models import fusing, logprobs
from tests.support.processes import ROOT

LIGER = ROOT / ".venv" / "liger"


@cache
def _install():
    load_deepspeed()  # first, since it would use Triton itself
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path.append(str(LIGER))
    del sys.modules["liger_kernel"]
    import triton.language as tl
    from liger_kernel.ops import cross_entropy, rms_norm
    from triton.runtime import interpreter

    # A pretend GPU's data is on the host already.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    # The interpreter has no libdevice, and leaves a float argument as Python's.
    rms_norm.rsqrt = lambda values: tl.rsqrt(values)
    cross_entropy.tanh = lambda values: 2 / (1 + tl.exp(-2 * values)) - 1
    convert = interpreter._implicit_cvt

    def with_floats(argument):
        if isinstance(argument, float):
            return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
        return convert(argument)

    interpreter._implicit_cvt = with_floats


def the_check(family, **settings):
    _install()
    return engines.fused_kernels([family], "fp32", **settings)


def against_transformers(family):
    _install()
    path, batch, compare = save_model({"model_type": family}), work.fixed_batch(), Tolerances("fp32")
    trainer, reference = load_engine("trainer", path, "fp32"), Reference(path)
    states = {(fusion.name, fusion.state) for fusion in fusing.fusions_of(trainer.network.model)}
    assert states == {("norms", "fused"), ("RoPE", "fused"), ("SwiGLU", "fused")}, trainer.warnings
    compare.logprobs("infer", trainer.logprobs(batch, work.TEMPERATURE).values, reference.logprobs(batch))
    work.train(trainer, batch)
    reference.train(batch)
    state, expected = work.optimizer_state(trainer), reference.mean_gradients()
    compare.gradients("gradients", {name: state[f"exp_avg/{name}"] for name in expected}, expected)

    sampler = load_engine("sampler", path, "fp32")
    sampler.cache.use_graphs = False  # a pretend graph does not record a Triton kernel
    samples, sampled = work.sample(sampler, work.PROMPTS[:3])
    compare.logprobs("sample", sampled, Reference(path).logprobs(samples))
    return compare.summary()


def the_head(scale=1.0, cap=None, temperature=1.0, has_sets=False):
    """Three chunks, of which one is kept and two are computed again."""
    _install()
    ids = torch.tensor([0, 5, 36, 7, 7, 20], device="cuda")
    sets = [TokenSet(np.array([0, 3])), None, TokenSet(np.array([1, 2]), True), None, None, TokenSet(np.array([20]))]
    temperature = torch.tensor(temperature, device="cuda")[:, None] if isinstance(temperature, list) else temperature
    targets = logprobs.Targets(ids, temperature, sets if has_sets else ())

    def fused(hidden, weight, bias):
        transform = logprobs.LogitTransform(scale, cap, fused=True)
        result = logprobs.chosen_logprobs(hidden, weight, targets, False, bias, transform)
        assert "Fused" in result.grad_fn.name()
        return result[0]

    def by_autograd(hidden, weight, bias):
        logits = scale * torch.nn.functional.linear(hidden, weight, bias)
        return logprobs.plain_logprobs(cap * torch.tanh(logits / cap) if cap else logits, targets, False)[0]

    inputs = [fusing.noise(torch.empty(shape, device="cuda"), len(shape)) for shape in ((6, 8), (37, 8), (37,))]
    with mock.patch.dict(logprobs.LOGIT_CHUNK, cuda=2 * 37), mock.patch.dict(logprobs.LOGITS_KEPT, cuda=2 * 37):
        assert fusing.difference(fused, by_autograd, inputs) is None


def a_second_backward_pass():
    _install()
    gate = torch.ones(2, 4, device="cuda", requires_grad=True)
    total = fusing.liger().swiglu(gate * 2, gate * 3).sum()
    total.backward(retain_graph=True)
    try:
        total.backward()
    except RuntimeError as error:
        return str(error)
