"""What a model's layers allow, read from its modules and configuration. It needs no weights."""

from typing import Any

from torch import nn

from stages.internals.transformers import carries_state, takes_any_attention

PACKABLE_LAYERS = {"full_attention", "sliding_attention"}


def packing_obstacle(model: Any) -> str | None:
    """Why its rows cannot lie end to end. A model with none must still pass the probe of `stages.models.probe`."""
    config = model.config.get_text_config()
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - PACKABLE_LAYERS):
        return f"its {others[0]} layers would let packed rows see each other"
    if carries_state(model):
        return "its layers carry a state from token to token"
    if not takes_any_attention(model):
        return "transformers cannot hand its attention to another function"
    return None


def windows(config: Any) -> list[int | None]:
    """For each layer, how many tokens one may attend to, itself included. None is all."""
    size = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [size if kind == "sliding_attention" else None for kind in kinds]


def expert_modules(model: nn.Module) -> dict[str, Any]:
    """The modules that keep a layer's experts in tensors whose first dimension is the expert.

    Each is called with the tokens' states, their experts and those experts' weights.
    """
    return {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "has_gate") and hasattr(module, "num_experts")
    }


def has_linear_head(model: Any) -> bool:
    """Whether the logits may be made a chunk at a time."""
    return type(model.get_output_embeddings()) is nn.Linear
