"""Which stored tensors a model may leave unused."""

import re
from typing import Any

from stages.internals.transformers import ignored_on_load

# Stored by older releases of transformers, and computed from the configuration now.
DERIVED = r"rotary_emb\.inv_freq$|(^|\.)position_ids$|\.(attn|attention)\.(masked_)?bias$|\.causal_mask$"
OTHER_MODALITIES = r"(^|\.)(visual|(vision|audio)_(tower|model)|multi_modal_projector|embed_(vision|audio))\."
DRAFT_LAYERS = r"(^|\.)(mtp|mtp_layers)\."  # which guess further tokens for speculative decoding
LANGUAGE_HEADS = (
    r"(^|\.)(lm_head|embed_out|pooler)\.|^(head|cls|output_projection|vocab_[a-z_]+)\.|^decoder\.(weight|bias)$"
)
VALUE_HEADS = r"^(v_head|value_head|score)\."  # such as PPO leaves beside a policy


def is_harmless(name: str, model: Any, head: str | None) -> bool:
    """Return whether the model can drop a stored tensor with no effect on `head`, or with None on any head."""
    patterns = [DERIVED, OTHER_MODALITIES, DRAFT_LAYERS, *ignored_on_load(model)]
    if head is not None:
        patterns.append(VALUE_HEADS if head == "lm" else LANGUAGE_HEADS)
    config = model.config.get_text_config()
    first = config.num_hidden_layers if (drafts := getattr(config, "num_nextn_predict_layers", 0)) else 0
    patterns += [rf"\.layers\.{number}\." for number in range(first, first + (drafts or 0))]
    return any(re.search(pattern, name) for pattern in patterns)
