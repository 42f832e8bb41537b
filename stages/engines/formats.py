"""A `WeightFormat` says how a model's weights lie in memory. Loading, weight sync and the plan all ask it.

This module imports torch only inside the methods that handle tensors, so the planner can use it.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch

Dtype = Literal["fp32", "bf16"]


@dataclass(frozen=True)
class WeightFormat:
    """Both formats are dense. A quantized one would have fewer `parameter_bytes`, and override the methods."""

    torch_name: str  # the name of the dtype that the model computes in
    value_bytes: int  # the size of one number of that dtype: an activation, a gradient, or a weight in transit
    parameter_bytes: float  # the size of one stored weight

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return getattr(torch, self.torch_name)

    def allocate(self, shape: tuple[int, ...], device: str) -> "torch.Tensor":
        import torch

        return torch.empty(shape, dtype=self.dtype, device=device)

    def assign(self, held: "torch.Tensor", values: "torch.Tensor") -> None:
        """Write dense `values` of any dtype into a tensor of this format."""
        held.copy_(values)

    def to_dense(self, held: "torch.Tensor") -> "torch.Tensor":
        """Return the weight as a tensor of `dtype`, which may be `held` itself."""
        return held.to(self.dtype)


FORMATS: dict[Dtype, WeightFormat] = {"fp32": WeightFormat("float32", 4, 4), "bf16": WeightFormat("bfloat16", 2, 2)}
