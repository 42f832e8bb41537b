"""How fast this process's device multiplies matrices: the yardstick for FLOP utilisation."""

import time
from functools import cache

import torch

from stages.model_files.tensors import DTYPES
from stages.models.kernels import product


@cache
def measure_flops(device: str, dtype: str) -> float:
    size = 8192 if device == "cuda" else 1024  # a smaller product is over so soon that its launch would count
    generator = torch.Generator(device).manual_seed(0)
    matrix = torch.randn(size, size, generator=generator, device=device).to(DTYPES[dtype])
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
