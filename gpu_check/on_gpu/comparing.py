"""This module compares an engine's numbers with transformers' own, allowing for the GPU's rounding."""

import numpy as np
import torch
from torch import Tensor

from stages.engines.formats import Dtype


class Mismatch(Exception):
    """An engine did not do what a check expects."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Mismatch(otherwise)


def expect_identical(what: str, found: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    expect(
        found.keys() == expected.keys(), f"{what}: the names differ, as {sorted(found.keys() ^ expected.keys())[:1]}"
    )
    for name, tensor in expected.items():
        expect(torch.equal(found[name], tensor), f"{what}: '{name}' differs")


def rounds_coarsely(dtype: Dtype) -> bool:
    """Return True for bf16, and for fp32 where the machine's settings turn its products into TF32."""
    if dtype == "bf16":
        return True
    matrix = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    exact, on_gpu = matrix @ matrix, matrix.cuda()
    return bool(((on_gpu @ on_gpu).cpu() - exact).norm() > 1e-5 * exact.norm())


class Tolerances:
    """`Tolerances` raises `Mismatch` at an error above its limit, and keeps the largest errors for the table."""

    def __init__(self, dtype: Dtype) -> None:
        self.is_coarse = rounds_coarsely(dtype)
        self.logprob_limit = 0.03 if self.is_coarse else 1e-4  # of the mean difference
        self.gradient_limit = 0.05 if self.is_coarse else 1e-4  # of a difference's norm, over the tensor's
        # A weight's change is a small difference of large numbers, in which the gradients of two steps may cancel.
        self.change_limit = 0.15 if self.is_coarse else 1e-3
        self._logprob_error = self._gradient_error = 0.0

    def logprobs(self, what: str, found: np.ndarray, expected: np.ndarray) -> None:
        error = float(abs(found - expected).mean())
        expect(error <= self.logprob_limit, f"{what}: log-probabilities are off by {error:.2g}")
        self._logprob_error = max(self._logprob_error, error)

    def gradients(self, what: str, found: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
        self._gradient_error = max(self._gradient_error, _largest_error(what, found, expected, self.gradient_limit))

    def changes(self, what: str, found: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
        _largest_error(what, found, expected, self.change_limit)

    def summary(self) -> str:
        text = f"log-probabilities off by {self._logprob_error:.1g} (limit {self.logprob_limit:g})"
        if self._gradient_error:
            text += f", gradients by {self._gradient_error:.1g} ({self.gradient_limit:g})"
        return text


def _largest_error(what: str, found: dict[str, Tensor], expected: dict[str, Tensor], limit: float) -> float:
    # A tensor that should be near zero holds only rounding, so it is measured against the largest one.
    smallest_norm = 0.01 * max(float(tensor.norm()) for tensor in expected.values())
    errors = []
    for name, tensor in expected.items():
        errors.append(float((found[name] - tensor).norm()) / max(float(tensor.norm()), smallest_norm))
        expect(errors[-1] <= limit, f"{what}: '{name}' is off by {errors[-1]:.2g} of its norm")
    return max(errors)
