"""`Downloads` brings the results of several decoding steps to the host, which then waits for the GPU only once."""

import torch
from torch import Tensor


class Downloads:
    def __init__(self) -> None:
        self._are_pending = False

    def start(self, tensor: Tensor) -> Tensor:
        """Return a tensor on the host that has the values of `tensor` once `wait` has returned."""
        if not tensor.is_cuda:
            return tensor
        self._are_pending = True
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return host.copy_(tensor, non_blocking=True)

    def wait(self) -> None:
        if self._are_pending:
            torch.cuda.current_stream().synchronize()
        self._are_pending = False
