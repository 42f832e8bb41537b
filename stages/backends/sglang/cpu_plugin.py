"""This SGLang plugin is for a server on a CPU. It may import only torch and SGLang.

SGLang's LoRA layers and its record of routing pin host memory for a GPU's sake, which torch refuses without one.
"""

from collections.abc import Callable
from importlib import import_module

import torch


def leave_memory_unpinned() -> None:
    for name in ("tensor", "zeros"):
        setattr(torch, name, _unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: tensor  # type: ignore[method-assign, assignment, misc]
    allocators = import_module("sglang.srt.mem_cache.pool_host.common").ALLOC_MEMORY_FUNCS
    allocators["cpu"] = lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)


def _unpinned(create: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, pin_memory=False, **options: create(*args, **options)
