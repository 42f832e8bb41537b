"""These functions describe one slot's machine, and time its device and its links, mostly for the health check."""

import os
import platform
import shutil
import socket
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stages.distributed.transfer import WeightChannel
from stages.engines.formats import FORMATS, Dtype
from stages.models.kernels import product

PACKAGES = ("rota-rlhf", "torch", "ray", "deepspeed", "transformers", "sglang")
NETWORK_VARIABLES = ("NCCL_IB_", "NCCL_NET", "NCCL_SOCKET_", "NCCL_FASTRAK_IFNAME", "GLOO_SOCKET_")
PAIR_SECONDS, MOST_TRIPS = 1.0, 12
MATRIX_SIZES = {"cpu": [1024], "cuda": [256, 512, 1024, 2048, 4096, 8192]}
LONG_ENOUGH_S = 0.02  # for a product's launch not to count


def describe_slot(device: str) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    device_info: dict[str, Any] = {"device": platform.machine(), "uuid": None}
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        device_info = {"device": f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB", "uuid": str(gpu.uuid)}
        versions |= {"cuda": str(torch.version.cuda), "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
        with suppress(OSError):
            versions["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    return {
        **device_info,
        "hostname": socket.gethostname(),
        "pid": os.getpid(),
        "versions": versions,
        "shared_memory": shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        "variables": {name: value for name, value in os.environ.items() if name.startswith(NETWORK_VARIABLES)},
    }


@cache
def measure_flops(device: str, dtype: Dtype) -> float:
    """Return the device's FLOP/s in matrix products. Sizes grow only until one takes long enough to time."""
    for size in MATRIX_SIZES[device]:
        seconds = _seconds_of_a_product(size, device, dtype)
        if seconds >= LONG_ENOUGH_S:
            break
    return 2 * size**3 / seconds


def _seconds_of_a_product(size: int, device: str, dtype: Dtype) -> float:
    generator = torch.Generator(device).manual_seed(0)
    matrix = torch.randn(size, size, generator=generator, device=device).to(FORMATS[dtype].dtype)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def time_collective(name: str, count: int, repeats: int, device: str) -> tuple[float, int]:
    """Return the seconds of one call on `count` floats in all, and how many of this rank's results are wrong."""
    call, result, right = _prepared(name, count, device)
    call()
    wrong = int((result != right).sum())
    dist.all_reduce(barrier := torch.zeros(1, device=device))
    barrier.item()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    result[0].item()  # on CUDA, reading it waits for all before it
    return (time.perf_counter() - start) / repeats, wrong


def _prepared(name: str, count: int, device: str) -> tuple[Callable[[], Any], Tensor, Tensor]:
    """Return a collective, its output and the right output. Small whole numbers make sums exact in any order."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    share, pattern = count // ranks, (torch.arange(count, device=device, dtype=torch.int32) % 251).float()
    own, offsets = slice(rank * share, (rank + 1) * share), sum(other % 13 for other in range(ranks))
    data = pattern + rank % 13
    if name == "all_reduce":
        return lambda: dist.all_reduce(data), data, pattern * ranks + offsets
    if name == "broadcast":
        return lambda: dist.broadcast(data, 0), data, pattern
    if name == "reduce_scatter":
        part = torch.zeros(share, device=device)
        return lambda: dist.reduce_scatter_tensor(part, data), part, pattern[own] * ranks + offsets
    whole, origins = torch.zeros_like(data), torch.arange(ranks, device=device).repeat_interleave(share)
    return lambda: dist.all_gather_into_tensor(whole, data[own]), whole, pattern + origins % 13


def time_pair(host: str, port: int, side: int, size: int, device: str, timeout_s: float) -> float:
    """Return the bytes a second of round trips between two ranks, in a new group. Side 0 decides when to stop."""
    channel = WeightChannel(host, port, side, 2, device, timeout_s)
    message = torch.ones(max(size // 4, 1), device=device)

    def trip(last: bool) -> float:
        start = time.perf_counter()
        message[0] = float(last)
        for root in (0, 1):
            channel.broadcast(message, root)
        message[0].item()
        return time.perf_counter() - start

    try:
        trip(last=False)  # connects
        seconds: list[float] = []
        while not message[0]:
            seconds.append(trip(last=sum(seconds) > PAIR_SECONDS or len(seconds) + 1 == MOST_TRIPS))
        return 2 * message.nbytes / statistics.median(seconds)
    finally:
        channel.close()
