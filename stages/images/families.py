"""`FAMILIES` lists the vision-language models that take images. The tests hold each to transformers' results."""

from typing import Any

FAMILIES = (
    *("idefics3", "llava", "gemma3"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)
BIDIRECTIONAL = ("gemma3",)  # the tokens of an image see each other in both directions
LOADED_FOR_TEXT_ALONE = ("qwen3_5", "qwen3_5_moe")  # without images, transformers leaves the tower out


def image_obstacle(config: dict[str, Any]) -> str | None:
    """Return why the model with this `config.json` takes no images, or None."""
    family = config.get("model_type")
    if family in FAMILIES:
        return None
    if "vision_config" in config:
        return f"it is a {family} model, and Rota gives images only to {', '.join(FAMILIES)}"
    return "it is a text model"
