"""This module uses torch's private API: some operators, NCCL's deadline, and the handles of CUDA IPC."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

DEVICE_ARGUMENT = 6  # of `rebuild_cuda_tensor`


def flash_attention(
    states: list[Tensor], bounds: list[Tensor], longest: list[int], scale: float, window: int | None = None
) -> Tensor:
    """Attend causally over query, key and value `states`. `bounds` and `longest` are each [queries', keys']."""
    options = {"scale": scale} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})
    return torch.ops.aten._flash_attention_forward(*states, *bounds, *longest, 0.0, True, False, **options)[0]


def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Return attention's output, and the logarithm of each softmax's denominator. `mask` is added to the scores."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)


def onednn_weight(weight: Tensor, rows: int) -> Any:
    """Return a copy of `weight` in the layout that suits products with `rows` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def divide_gradients(optimizer: Any, divisor: Tensor | None) -> None:
    """Have a fused optimizer's kernel divide each gradient as it reads it."""
    optimizer.grad_scale = divisor


def nccl_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def group_timeout() -> timedelta:
    """Return the worker group's timeout, which a group made within it would not inherit."""
    world: Any = dist.group.WORLD
    device = torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")
    return world._get_backend(device).options._timeout


def ipc_handle(tensor: Tensor, device: int) -> list[Any]:
    """Return a handle to `tensor`, for a process in which its GPU has the number `device`."""
    handle = list(reduce_tensor(tensor)[1])
    handle[DEVICE_ARGUMENT] = device
    return handle


class IpcTensor(list[Any]):
    """An `IpcTensor` is an `ipc_handle` that unpickles as the tensor that it points to."""

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_cuda_tensor, tuple(self)
