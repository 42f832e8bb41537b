"""`upload` is the one way in which a pass's numbers go from the host to its device."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: ArrayLike, device: str | torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return a copy of `values` on `device`. The host does not wait for the work that a GPU has queued."""
    tensor = torch.tensor(values, dtype=dtype)
    if torch.device(device).type == "cuda":
        tensor = tensor.pin_memory()  # torch keeps this memory until the copy has run
    return tensor.to(device, non_blocking=True)
