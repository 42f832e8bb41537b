"""In a run with images, `with_sight` decides whether a model is given them, or refuses that model."""

from dataclasses import replace
from typing import Any

from conf.errors import Refusal
from conf.schema import Config
from stages.engines.kinds import ModelSpec
from stages.images.families import image_obstacle


def with_sight(spec: ModelSpec, config: Config, described: dict[str, Any]) -> ModelSpec:
    """Return the spec with `sees_images`. `described` is the model's `config.json`, or empty if that is not at hand."""
    key, path = f"models.{spec.name}", spec.settings.path
    obstacle = image_obstacle(described) if described else None
    if spec.gets_tokens:
        if obstacle:
            raise Refusal(f"{key} ('{path}') cannot take the data's images: {obstacle}.")
        if not spec.settings.see_images:
            raise Refusal(f"{key}.see_images cannot be false: '{spec.name}' is handed the tokens of the data's images.")
    elif obstacle and spec.settings.see_images:
        if config.row_lengths and config.row_lengths.image_tokens:
            raise Refusal(
                f"{key} ('{path}') cannot take the data's images: {obstacle}.\n"
                f"To let it score the text alone, set {key}.see_images=false."
            )
        return replace(spec, settings=replace(spec.settings, see_images=False))  # the tools may never show one
    return replace(spec, sees_images=spec.settings.see_images)
