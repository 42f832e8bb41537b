"""In a run with images, `with_sight` decides whether a model is given them, or refuses that model."""

from dataclasses import replace
from typing import Any

from conf.errors import Refusal
from conf.schema import Config
from stages.engines.kinds import ModelSpec
from stages.images.families import image_obstacle

WITHOUT_IMAGES = ", or if no tool or agent shows any, set models.policy.see_images=false"


def with_sight(spec: ModelSpec, config: Config, described: dict[str, Any]) -> ModelSpec:
    """Return the spec with `sees_images`. `described` is the model's `config.json`, or empty if that is not at hand."""
    key, path = f"models.{spec.name}", spec.settings.path
    obstacle = image_obstacle(described) if described else None
    in_the_data = config.row_lengths and config.row_lengths.image_tokens
    if spec.gets_tokens:
        if obstacle:
            fix = "Name a model that does" + ("" if in_the_data else WITHOUT_IMAGES)
            raise Refusal(f"{key} ('{path}') cannot take the run's images: {obstacle}. {fix}.")
        if not spec.settings.see_images:
            raise Refusal(f"{key}.see_images cannot be false: '{spec.name}' is handed the tokens of the data's images.")
    elif obstacle and spec.settings.see_images:
        if in_the_data:
            raise Refusal(
                f"{key} ('{path}') cannot take the data's images: {obstacle}.\n"
                f"To let it score the text alone, set {key}.see_images=false."
            )
        return replace(spec, settings=replace(spec.settings, see_images=False))  # the tools may never show one
    return replace(spec, sees_images=spec.settings.see_images)
