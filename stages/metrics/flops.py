"""How fast this process's device multiplies matrices: the yardstick for FLOP utilisation."""

import time
from functools import cache

import torch

from stages.engines.formats import FORMATS, Dtype
from stages.models.kernels import product

SIZES = {"cpu": [1024], "cuda": [256, 512, 1024, 2048, 4096, 8192]}
LONG_ENOUGH_S = 0.02  # for a product's launch not to count


@cache
def measure_flops(device: str, dtype: Dtype) -> float:
    """Return the device's FLOP/s in matrix products. Sizes grow only until one takes long enough to time."""
    for size in SIZES[device]:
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
