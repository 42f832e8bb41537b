"""This module says what SGLang can serve, and at which sizes. The planner and the server's flags both ask here."""

from typing import Any

from stages.engines.formats import Dtype
from stages.model_files.metadata import text_config

FLASHINFER_HEAD_WIDTHS = (64, 128, 256, 512)
NARROWEST_HEAD = min(FLASHINFER_HEAD_WIDTHS)


def serving_obstacle(config: dict[str, Any], dtype: Dtype, architectures: frozenset[str] | None) -> str | None:
    """Return why `engine=auto` keeps the model with this `config.json` from SGLang, or None.

    `architectures` are those that the installed SGLang implements, where that is known.
    """
    if dtype == "fp32":
        return "it computes in fp32, which SGLang's fast kernels do not take"
    width = head_width(config)
    if width and width < NARROWEST_HEAD:
        return f"its attention heads are {width} wide, and SGLang's fast kernels need {NARROWEST_HEAD} or more"
    own = config.get("architectures")
    if own and architectures and architectures.isdisjoint(own):
        return f"SGLang has no implementation of {own[0]}"
    return None


def needs_triton(config: dict[str, Any], dtype: Dtype) -> bool:
    """Return whether FlashInfer, which is SGLang's own choice on most GPUs, would reject the model."""
    return dtype == "fp32" or head_width(config) not in (None, *FLASHINFER_HEAD_WIDTHS)


def head_width(config: dict[str, Any]) -> int | None:
    """Return the width of an ordinary attention head, or None where the model has none or does not say."""
    text = text_config(config)
    if text.get("kv_lora_rank"):  # latent attention has kernels of its own
        return None
    hidden = text.get("hidden_size") or text.get("n_embd")
    heads = text.get("num_attention_heads") or text.get("n_head")
    width = text.get("head_dim")
    if not width and isinstance(hidden, int) and isinstance(heads, int):
        width = hidden // heads
    return width if isinstance(width, int) else None
