"""Everything by which a run that an earlier release stored goes on with the defaults that it began with."""

from typing import Any

from conf.given import given_settings
from conf.schema import Config
from conf.schema.reward import OPENAI_KEY
from conf.schema.setting import walk
from conf.steering import assign
from stages.batch import Batch, Ragged
from stages.engines.inputs import ALLOWED, INPUT_COLUMNS, TEMPERATURES
from stages.stage import Binding

SETTINGS_VERSION = 2  # in `run.json`. A marker without one holds settings of version 1
CHANGED_DEFAULTS = (
    *("data.max_prompt_tokens", "data.max_tokens", "data.overlong", "data.train_on"),
    *("rollout.limit_reward", "rollout.request_temperature"),
)
FIRST_PROMPT_LIMIT = 1024  # version 1's default of `data.max_prompt_tokens`


def upgrade_settings(settings: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Rewrite stored `settings`, in place, so that they mean today what they meant when they were stored."""
    if settings.get("rollout", {}).get("agent"):
        settings["rollout"].setdefault("request_temperature", False)
    if "settings_version" in metadata:
        return
    if not metadata.get("keys_are_named"):
        _forget_the_default_key(settings)
    settings.setdefault("data", {}).setdefault("train_on", "last")
    _spell_out_the_row_limits(settings)
    settings.setdefault("rollout", {}).setdefault("limit_reward", 0.0)


def first_settings_version(metadata: dict[str, Any]) -> int:
    """Return the version with whose defaults the run began. A fork has that of its parent."""
    return int(metadata.get("first_settings_version", metadata.get("settings_version", 1)))


def keep_first_defaults(config: Config, stored: Config, metadata: dict[str, Any]) -> None:
    """Give `config` the stored value of each default that has changed, so that the first command resumes the run."""
    if first_settings_version(metadata) == SETTINGS_VERSION:
        return
    given = given_settings(config)
    for key, value, _ in walk(stored):
        if key in CHANGED_DEFAULTS and key not in given:
            assign(config, key, value)


def seed_names(stored: Config | None, pins: dict[str, Any]) -> dict[str, str]:
    """Return what joins the seed of each model's new heads and adapters, which a replay must draw again.

    That is nothing in a new run. Version 1 took the model's first path, which its earliest runs have only as a setting.
    """
    if "first_paths" in pins or stored is None:
        return dict(pins.get("first_paths", {}))
    return {name: str(model.path) for name, model in stored.models.items() if model.path}


def with_later_columns(batch: Batch, stage: Binding) -> Batch:
    """Give a stored batch of `stage` the empty `allowed` and `temperatures` that generation did not yet write then."""
    is_of_the_stage = stage.writes.get("response_ids", "") in batch
    absent = [own for own in (ALLOWED, TEMPERATURES) if own in stage.writes and stage.writes[own] not in batch]
    blanks = {stage.writes[own]: Ragged.blank(len(batch), INPUT_COLUMNS[own].dtype) for own in absent}
    return batch.with_columns(**blanks) if is_of_the_stage else batch


def _forget_the_default_key(settings: dict[str, Any]) -> None:
    """Version 1 stored OPENAI_API_KEY for each judge, although the user had not named it for that host."""
    for model in settings.get("models", {}).values():
        if model.get("judge", {}).get("api_key_env") == OPENAI_KEY:
            model["judge"]["api_key_env"] = None


def _spell_out_the_row_limits(settings: dict[str, Any]) -> None:
    """Version 1 limited a given response by the sampler's limit, and took the default beside `max_tokens` for none."""
    data = settings["data"]
    if settings.get("workflow", {}).get("data", "prompts") == "prompts":
        return
    if not data.get("max_tokens"):
        data["max_tokens"] = data["max_prompt_tokens"] + settings["sampling"]["max_new_tokens"]
    elif data["max_prompt_tokens"] == FIRST_PROMPT_LIMIT:
        data["max_prompt_tokens"] = None
