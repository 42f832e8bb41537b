"""This module decides whether a run has images, and refuses the settings and models that do not suit them."""

from dataclasses import replace

from conf.errors import Refusal
from conf.given import default_values, typed_settings
from conf.keys import as_of_the_run
from conf.schema import Config
from conf.schema.data import RowLengths
from conf.schema.setting import values_of
from flows.plan.compiler.images import WITHOUT_IMAGES
from flows.plan.types import Plan
from flows.store.continuity import StoredRun
from stages.chat.loading import template_options
from stages.chat.tokens import Chat
from stages.data.lengths import token_models
from stages.data.tokenizer import Tokenizer
from stages.images.families import LOADED_FOR_TEXT_ALONE, image_obstacle
from stages.images.processing import PROCESSOR_FILES
from stages.images.references import ImageRef
from stages.model_files.folders import config_at_hand, model_folder

OF_THE_DATA = ("data.image_key", "data.fetch_images")
OF_ANY_IMAGE = ("data.processor_args", "runtime.image_cache_gb", "plan.image_tokens", "train_vision")
PROBES = [ImageRef("0" * 32, *size).text for size in ((96, 64), (1200, 1600))]


def rollouts_may_show_images(config: Config) -> bool:
    """Return whether a tool, an environment or an agent could show the policy an image."""
    models = token_models(config)
    if not (config.is_multi_turn and models and all(model.see_images for model in models)):
        return False
    described = config_at_hand(models[0])
    if not described or image_obstacle(described):
        return False
    folder = model_folder(models[0], weights=False)
    return any((folder / name).is_file() for name in PROCESSOR_FILES)  # or else it was saved for text alone


def as_it_began(lengths: RowLengths, config: Config, stored: StoredRun) -> RowLengths:
    """Keep the models of stored work as they were loaded. Only other data or a fork's first rollouts bring images."""
    if stored.metadata.images:
        return replace(lengths, expects_images=True)
    begins_rollouts = lengths.expects_images and not stored.config.is_multi_turn
    for model in token_models(config) if lengths.image_tokens or begins_rollouts else ():
        if (config_at_hand(model) or {}).get("model_type") in LOADED_FOR_TEXT_ALONE:  # so its names would differ
            raise Refusal(
                f"The stored run has loaded '{model.path}' for text alone, so its checkpoints cannot go on with "
                f"images. Start a new run from its export{'' if lengths.image_tokens else WITHOUT_IMAGES}."
            )
    return replace(lengths, expects_images=begins_rollouts)


def check_images(config: Config, plan: Plan) -> None:
    """Refuse what shows once the data has been read."""
    in_the_data = bool(config.row_lengths and config.row_lengths.image_tokens)
    if not in_the_data:
        _refuse_typed(config, OF_THE_DATA, "no row of the data has an image")
    if not config.has_images:
        _refuse_typed(config, OF_ANY_IMAGE, "no row of the data has an image")
    if not (in_the_data or config.is_multi_turn):
        _refuse_typed(config, ("see_images",), "no row of the data has an image")
    if in_the_data or (config.has_images and config.data.processor_args):
        _require_the_same_tokens(config, plan)


def _refuse_typed(config: Config, names: tuple[str, ...], reason: str) -> None:
    values, defaults = values_of(config), default_values(config)
    for key in typed_settings(config):
        own = as_of_the_run(key)
        if any(f".{name}." in f".{own}." for name in names) and values.get(key) not in (None, "", defaults.get(own)):
            hint = " Is that the column's name?" if own == "data.image_key" else ""
            raise Refusal(f"{key} has no effect: {reason}.{hint}\nLeave out what has no effect.")


def _require_the_same_tokens(config: Config, plan: Plan) -> None:
    """Refuse models that are handed the same token ids, and whose processors give an image different ones."""
    specs = {placed.spec.settings.path: placed.spec for placed in plan.models.values() if placed.spec.gets_tokens}
    if len(specs) == 1 and config.row_lengths and config.row_lengths.image_tokens:
        return  # reading the data has tried its processor
    options, (first, *others) = template_options(config.data), specs.values()
    wanted = Tokenizer(first.settings, options).apply(Chat.ids, "".join(PROBES))
    for spec in others:
        if Tokenizer(spec.settings, options).apply(Chat.ids, "".join(PROBES)) != wanted:
            raise Refusal(
                f"models.{spec.name} ('{spec.settings.path}') gives an image other tokens than models.{first.name} "
                f"('{first.settings.path}'), and both are handed the same. Name a model with the same processor, or "
                "set the sizes for both in data.processor_args."
            )
