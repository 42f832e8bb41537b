"""This module calls Liger's Triton kernels below their public layers, which overwrite gradients or stall the host.

Importing it needs `liger-kernel` and Triton.
"""

from typing import Any

import torch
import triton
from liger_kernel.ops import cross_entropy as liger_cross_entropy
from liger_kernel.ops.rms_norm import rms_norm_backward, rms_norm_forward
from liger_kernel.ops.rope import LigerStridedRopeFunction
from liger_kernel.ops.swiglu import swiglu_backward, swiglu_forward
from torch import Tensor


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Return `hidden` over its root mean square, times `offset + weight`. It is computed in fp32."""
    return _RmsNorm.apply(hidden.contiguous(), weight, epsilon, offset)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`. The backward pass overwrites both, so nothing else may keep them."""
    return _SwiGlu.apply(gate.contiguous(), up.contiguous())


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate the first `width` values of each head, one half against the other.

    The states are [rows, heads, tokens, head's width], and `cos` and `sin` [1, tokens, width] with equal halves.
    Liger's other RoPE would overwrite its inputs and its gradients.
    """
    query, key = LigerStridedRopeFunction.apply(
        query.transpose(1, 2), key.transpose(1, 2), cos[0], sin[0], cos.shape[-1], 1
    )
    return query.transpose(1, 2), key.transpose(1, 2)


def cross_entropy(logits: Tensor, ids: Tensor, cap: float | None, with_gradient: bool) -> Tensor:
    """Return each row's loss in fp32. With `with_gradient`, each row of `logits` becomes the gradient of its loss.

    Liger's own launcher reads the GPU three times, to count and check the ids.
    """
    logits.gather(1, ids[:, None])  # torch checks the ids' range, where the kernel would write outside the row
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    unused = dict.fromkeys(["weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr"])
    off = dict.fromkeys(["RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS", "HAS_WEIGHT"], False)
    liger_cross_entropy.liger_cross_entropy_kernel[(len(logits),)](
        X_ptr=logits,
        X_stride=logits.stride(0),
        Y_ptr=ids,
        Y_stride=ids.stride(0),
        loss_ptr=losses,
        loss_stride=1,
        token_accuracy_stride=0,
        predicted_tokens_stride=0,
        n_cols=logits.shape[1],
        n_non_ignore=1,
        sum_non_ignore_weight=1,
        weight_sum=0.0,
        ignore_index=-100,
        lse_square_scale=0.0,
        label_smoothing=0.0,
        reduction="none",
        softcap=cap,
        BLOCK_SIZE=min(liger_cross_entropy.MAX_FUSED_SIZE, triton.next_power_of_2(logits.shape[1])),
        HAS_SOFTCAPPING=cap is not None,
        HAS_GRADIENTS=with_gradient,
        num_warps=32,
        **unused,
        **off,
    )
    return losses


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        output, rows, scales, block, warps, casting = rms_norm_forward(hidden, weight, epsilon, offset, "gemma", None)
        ctx.save_for_backward(rows, weight, scales)
        ctx.settings = offset, casting, block, warps
        return output.detach()  # a view that a custom function returns cannot be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Not in place: where a norm's output joins the residual, as in Gemma 2, both get the same `grad`.
        options = {"in_place": False, "row_mode": None, "needs_dw": ctx.needs_input_grad[1]}
        return *rms_norm_backward(grad.contiguous(), *ctx.saved_tensors, *ctx.settings, **options), None, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        *_, output = swiglu_forward(gate, up)
        ctx.save_for_backward(gate, up)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        # torch does not see a kernel's writes. Told of them, it refuses a second backward pass, which would be wrong.
        torch.autograd.graph.increment_version([gate, up])
        return swiglu_backward(gate, up, grad.contiguous())
