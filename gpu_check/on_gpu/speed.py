"""This benchmark times an update, decoding and an offload, each against what the same GPU does without Rota."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import transformers

from conf.schema import SamplingConfig
from gpu_check.on_gpu.models import best_dtype, load_engine, save_model
from gpu_check.on_gpu.work import batch_of, random_tokens
from stages.batch import Batch, Ragged
from stages.engines.base import Meter, Outputs
from stages.engines.formats import FORMATS
from stages.engines.kinds import Kind
from stages.metrics.probes import measure_flops

ENOUGH_S = 15  # after so long, a slow GPU is spared further repeats


@dataclass(frozen=True)
class Size:
    name: str
    gpu_gib: float  # the memory that must be free
    host_gib: float
    shape: dict[str, Any]
    update: tuple[int, int, int]  # rows, prompt tokens and response tokens. No two prompts are the same
    micro_batch: int
    decoding: tuple[int, int, int]


def _llama(vocabulary: int, width: int, layers: int) -> dict[str, Any]:
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(width // 256, 1)}
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": 4 * width}
    return {**heads, **sizes, "num_hidden_layers": layers, "tie_word_embeddings": True}


SIZES = [
    Size("Llama of 1.2B", 70, 48, _llama(128256, 2048, 16), (128, 512, 512), 16, (64, 128, 256)),
    Size("Llama of 280M", 20, 12, _llama(32000, 1024, 16), (32, 512, 512), 4, (64, 128, 128)),
    Size("Llama of 50M", 6, 4, _llama(32000, 512, 8), (32, 256, 256), 4, (32, 128, 128)),
    Size("toy model", 0, 0, _llama(260, 64, 2), (4, 8, 8), 4, (4, 8, 8)),
]
# For the largest size. An update's is its FLOP utilisation on an H100, as a share of the data sheet's peak.
TARGETS = {"update": 0.45, "decoding": 3.0, "offload": 0.8}
# The dense bf16 TFLOP/s of NVIDIA's data sheets, by the first of these texts that the GPU's name has.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989}


def size_for(gpu_bytes: float, host_bytes: float) -> Size:
    return next(size for size in SIZES if gpu_bytes >= size.gpu_gib * 2**30 and host_bytes >= size.host_gib * 2**30)


def update() -> str:
    size, trainer = _model()[0], _engine("trainer")
    rows, prompt, response = size.update
    batch = batch_of(list(random_tokens(rows, prompt)), list(random_tokens(rows, response)))

    def loss(_: Batch, outputs: Outputs) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        assert outputs.logprobs is not None
        return -outputs.logprobs.sum() / (rows * response), {}

    def step() -> None:
        trainer.meter = Meter()
        trainer.step(batch, loss)

    seconds = _seconds(step)
    flops = trainer.meter.flops / seconds
    bare = f"{flops / measure_flops('cuda', best_dtype()):.2f} of a bare matrix product's speed"
    speed = f"{bare}, at {flops / 1e12:.3g} TFLOP/s"
    peak = peak_flops(torch.cuda.get_device_name())
    if peak is None:
        return f"{speed} ({size.name}, {best_dtype()})"
    return _figure("update", flops / peak, f"the GPU's peak FLOP/s and {speed}")


def peak_flops(gpu_name: str) -> float | None:
    return next((tflops * 1e12 for name, tflops in PEAK_TFLOPS.items() if name in gpu_name), None)


def decoding() -> str:
    (size, path), sampler = _model(), _engine("sampler")
    rows, prompt, response = size.decoding
    prompts = random_tokens(rows, prompt)
    sampling = SamplingConfig(max_new_tokens=response, ignore_eos=True)
    ours = _seconds(lambda: sampler.generate(Ragged.from_rows(prompts, np.int32), np.arange(rows), sampling))
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=FORMATS[best_dtype()].dtype).to("cuda")
    ids = torch.tensor(prompts, dtype=torch.long, device="cuda")
    settings = {"max_new_tokens": response, "min_new_tokens": response, "do_sample": True, "top_k": 0}
    theirs = _seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **settings))
    return _figure("decoding", theirs / ours, f"transformers' speed, at {rows * response / ours:.0f} tokens/s")


def offload() -> str:
    trainer = _engine("trainer")

    def round_trip() -> None:
        trainer.buffers["optimizer"].changed = True  # as after a step
        trainer.offload(["optimizer"])
        trainer.onload(["optimizer"])

    ours, size = _seconds(round_trip), trainer.measured_bytes()["optimizer"]
    host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    device = torch.empty_like(host, device="cuda")
    bare = _seconds(lambda: device.copy_(host.copy_(device, non_blocking=True), non_blocking=True))
    return _figure("offload", bare / ours, f"a pinned copy's speed, at {2 * size / ours / 1e9:.3g} GB/s")


@cache
def _model() -> tuple[Size, Path]:
    torch.cuda.empty_cache()
    size = size_for(torch.cuda.mem_get_info()[0], _free_host_bytes())
    return size, save_model(size.shape, device="cuda")


def _free_host_bytes() -> float:
    """Return the free host memory, within a container's limit where there is one."""
    free, limit = psutil.virtual_memory().available, Path("/sys/fs/cgroup/memory.max")
    if limit.is_file() and limit.read_text().strip().isdigit():
        free = min(free, int(limit.read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)


def _engine(kind: Kind) -> Any:
    size, path = _model()
    runtime = {
        "offload_to": "host",
        "train_micro_batch_size": size.micro_batch,
        "max_tokens_per_pass": 16384,
        "generation_batch_size": size.decoding[0],
    }
    return load_engine(kind, path, best_dtype(), runtime=runtime, optimizer={"lr": 1e-6, "clip_grad": 1.0})


def _seconds(work: Callable[[], object]) -> float:
    """Return the median time of up to three runs, after one to warm up."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 4 and sum(times) < ENOUGH_S):
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _figure(name: str, ratio: float, of_what: str) -> str:
    size = _model()[0]
    target = f"; target {TARGETS[name]:.2f}" if size is SIZES[0] else ""
    return f"{ratio:.2f} of {of_what} ({size.name}, {best_dtype()}{target})"
