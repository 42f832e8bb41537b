"""This module does all the reading of run directories that earlier releases stored."""

import json
import re
from contextlib import suppress
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from jinja2 import Environment, TemplateSyntaxError
from safetensors import SafetensorError, safe_open

from conf.given import given_settings
from conf.keys import with_settings
from conf.schema import Config
from conf.schema.reward import OPENAI_KEY
from conf.schema.setting import values_of
from flows.store import checksums
from flows.store.checkpoints import Manifest
from flows.store.metadata import Metadata, Pins, Rollback, RunChange
from flows.store.row_scores import RowScores, added_up, row_key, score_totals
from stages.batch import Batch, Ragged
from stages.engines.inputs import ALLOWED, INPUT_COLUMNS, TEMPERATURES
from stages.stage import Binding

CHANGED_DEFAULTS = {  # by the version of the settings that has changed them
    2: (
        *("data.max_prompt_tokens", "data.max_tokens", "data.overlong", "data.train_on"),
        *("rollout.limit_reward", "rollout.request_temperature"),
    ),
    3: ("algorithm.value_head_std",),
    4: ("rollout.nodes",),
}
FIRST_PROMPT_LIMIT = 1024  # version 1's default of `data.max_prompt_tokens`
FIRST_METADATA = {"data": dict, "models": dict, "export": list, "finished": int | None}  # which had no checksum
FIRST_LINKS = {  # the first release stored no `workflow.links`, and its workflows had these
    "workflow.stages.reference.when": "algorithm.kl_coef",
    "workflow.stages.reward.sum_of": "algorithm.rewards",
    "workflow.eval.reward.sum_of": "algorithm.rewards",
}
LATER_PLAN_KEYS = ("rounds", "rollouts", "seconds_per_episode", "time")


def upgrade_metadata(content: dict[str, Any], settings_file: Path) -> Metadata:
    """Return the `Metadata` in the content of a `run.json`. A key that it lacks takes its default."""
    known = _known_to(Metadata, content)
    if checksums.KEY not in content:
        has_all = all(key in content and isinstance(content[key], kind) for key, kind in FIRST_METADATA.items())
        if not (has_all and content["data"] and content["models"]) or "settings" in content:
            raise checksums.Damaged("it lacks what Rota writes there")
        with suppress(OSError):  # the first release had its settings only in that file
            known["settings"] = _if_whole(settings_file.read_bytes().decode(errors="replace"))
    known.setdefault("first_settings_version", content.get("settings_version", 1))
    known["pinned"] = Pins(**_known_to(Pins, content.get("pinned", {})))
    known["changes"] = [RunChange(**_known_to(RunChange, change)) for change in content.get("changes", [])]
    known["rollbacks"] = [Rollback(**_known_to(Rollback, one)) for one in content.get("rollbacks", [])]
    known["other_keys"] = {key: value for key, value in content.items() if key not in (*known, checksums.KEY)}
    return Metadata(**known)


def upgrade_settings(settings: dict[str, Any], metadata: Metadata) -> None:
    """Rewrite stored `settings`, in place, so that they mean today what they meant when they were stored."""
    settings.setdefault("workflow", {}).setdefault("links", dict(FIRST_LINKS))
    settings["runtime"] = {"eval_sets": {}, "fork_episode": None} | settings["runtime"]
    if settings.setdefault("rollout", {}).get("agent"):
        settings["rollout"].setdefault("request_temperature", False)
    if settings.get("cluster", {}).get("address"):  # its tools may need what only the driver's node has
        settings["rollout"].setdefault("nodes", "driver")
    settings.setdefault("algorithm", {}).setdefault("value_head_std", None)
    for model in settings.get("models", {}).values():
        if "recomputed_layers" not in model and model.get("gradient_checkpointing") is False:
            model["gradient_checkpointing"] = None  # false was the default, and recomputation changes no result
    if metadata.settings_version:
        return
    if not metadata.other_keys.get("keys_are_named"):
        _forget_the_default_key(settings)
    settings.setdefault("data", {}).setdefault("train_on", "last")
    _spell_out_the_row_limits(settings)
    settings["rollout"].setdefault("limit_reward", 0.0)


def upgrade_plan(plan: dict[str, Any]) -> dict[str, Any]:
    return dict.fromkeys(LATER_PLAN_KEYS) | plan


def with_first_defaults(config: Config, stored: Config, metadata: Metadata) -> Config:
    """Give `config` the stored value of each default that has changed, so that the first command resumes the run."""
    changed = {
        key for version, keys in CHANGED_DEFAULTS.items() if version > metadata.first_settings_version for key in keys
    }
    if not changed:
        return config
    values = values_of(stored)
    return with_settings(config, {key: values[key] for key in changed - given_settings(config)})


def position_of(checkpoint: Manifest, config: Config) -> int:
    """Return a checkpoint's position in the prompt stream. The first release stored none, and dropped no prompt."""
    prompts = config.runtime.sample_per_episode // config.workflow.samples_per_prompt
    return checkpoint.episode * prompts if checkpoint.position is None else checkpoint.position


def seed_names(stored: Config | None, pins: Pins) -> dict[str, str]:
    """Return what joins the seed of each model's new heads and adapters, which a replay must draw again.

    That is nothing in a new run. Version 1 took the model's first path, which its earliest runs have only as a setting.
    """
    if pins.first_paths is not None or stored is None:
        return pins.first_paths or {}
    return {name: str(model.path) for name, model in stored.models.items() if model.path}


def with_later_columns(batch: Batch, stage: Binding) -> Batch:
    """Give a stored batch of `stage` the empty `allowed` and `temperatures` that generation did not yet write then."""
    is_of_the_stage = stage.writes.get("response_ids", "") in batch
    absent = [own for own in (ALLOWED, TEMPERATURES) if own in stage.writes and stage.writes[own] not in batch]
    blanks = {stage.writes[own]: Ragged.blank(len(batch), INPUT_COLUMNS[own].dtype) for own in absent}
    return batch.with_columns(**blanks) if is_of_the_stage else batch


def row_scores_of_samples(samples: list[dict[str, Any]], metric: str) -> RowScores:
    """Return the rows' scores of a run that has no `scores/`, from its first samples, whose columns may be cut."""
    if not samples or not all({"group_id", "prompt", "response", "score"} <= sample.keys() for sample in samples):
        return {}
    columns = {name: [sample.get(name) for sample in samples] for name in samples[0] if name != "row"}
    batch = Batch({**columns, "score": np.array(columns["score"], dtype=float)})
    sums, counts = score_totals(batch).get(metric, (np.zeros(len(batch)),) * 2)
    return added_up((row_key(batch, rows), (sums[rows].sum(), counts[rows].sum())) for rows in batch.groups())


def unlisted_export_damage(export: Path, configs: tuple[str, ...]) -> str:
    """Say what is damaged in an export of the first release, which kept no list of its files."""
    needed = {"config": configs, "weights": ("*.safetensors",), "tokenizer_config.json": ("tokenizer_config.json",)}
    needed["tokenizer"] = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.*")
    for what, patterns in needed.items():
        if not any(next(export.glob(pattern), None) for pattern in patterns):
            return f"{export} lacks its {what}"
    for file in sorted(export.iterdir()):
        try:
            _try_to_read(file)
        except (OSError, ValueError, KeyError, SafetensorError, TemplateSyntaxError):
            return f"{file} is damaged"
    return ""


def _try_to_read(file: Path) -> None:
    if file.suffix == ".safetensors":
        safe_open(file, "numpy")
    elif file.name.endswith(".index.json"):
        for shard in set(json.loads(file.read_bytes())["weight_map"].values()):
            file.with_name(shard).stat()
    elif file.suffix == ".json":
        json.loads(file.read_bytes())
    elif file.suffix == ".jinja":
        text = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", file.read_text(encoding="utf-8"))
        if not text or "\0" in text:
            raise ValueError("it is empty, or holds zeros")
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(text)


def _known_to(kind: type, content: dict[str, Any]) -> dict[str, Any]:
    return {item.name: content[item.name] for item in fields(kind) if item.name in content}


@lru_cache(maxsize=4)
def _if_whole(settings: str) -> str | None:
    """Return the first release's `settings`, or None if their last setting shows that they were cut short."""
    with suppress(yaml.YAMLError, KeyError, TypeError):
        if settings.endswith("\n") and isinstance(yaml.safe_load(settings)["profile"]["ranks"], list):
            return settings
    return None


def _forget_the_default_key(settings: dict[str, Any]) -> None:
    """Drop the OPENAI_API_KEY that version 1 stored for each judge, although the user had not named it."""
    for model in settings.get("models", {}).values():
        if model.get("judge", {}).get("api_key_env") == OPENAI_KEY:
            model["judge"]["api_key_env"] = None


def _spell_out_the_row_limits(settings: dict[str, Any]) -> None:
    """State version 1's limits: the sampler's held for a given response, and `max_tokens` lifted the default."""
    data = settings["data"]
    if settings["workflow"].get("data", "prompts") == "prompts":
        return
    if not data.get("max_tokens"):
        data["max_tokens"] = data["max_prompt_tokens"] + settings["sampling"]["max_new_tokens"]
    elif data["max_prompt_tokens"] == FIRST_PROMPT_LIMIT:
        data["max_prompt_tokens"] = None
