"""Whether stored work still means the same under the settings and data that would continue it."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.load import reload_config
from conf.schema import Config
from conf.schema.setting import walk
from conf.secrets import REDACTED, public_settings
from flows.plan.steps import ModelStep
from flows.plan.types import Plan
from flows.store.directory import RunDirectory


def check_settings(directory: RunDirectory, config: Config, plan: Plan) -> None:
    stored, given = _without_variables(directory.settings()), _without_variables(public_settings(config))
    before, now = (_comparable(config if given == stored else reload_config(one), plan) for one in (stored, given))
    was = directory.metadata().get("models", {})
    for name, identity in model_identities(plan).items():
        key, path = f"models.{name}.path", config.models[name].path
        if was.get(name) == identity:  # it has only moved
            before[key] = now[key]
        elif before[key] == now[key] and was.get(name, identity) != identity and identity != path:
            now[key] = "other weights than the run began with" if plan.models[name].slots else identity
    changes = [
        f"  {key}: {before.get(key)!r} -> {now.get(key)!r}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]
    if changes:
        raise Refusal(
            "\n".join(
                [
                    f"'{directory.path}' holds a run whose stored work would mean something else with:",
                    *changes[:10],
                    "Resume it without these changes, or start a new run in another runtime.output_dir.",
                ]
            )
        )
    done = directory.finished_episodes()
    if plan.graphs["train"] and config.runtime.num_episode < done:
        raise Refusal(f"runtime.num_episode is {config.runtime.num_episode}, but the run has finished {done} already.")


def model_identities(plan: Plan) -> dict[str, str]:
    paths = {
        name: str(placed.spec.settings.path) if placed.slots else "a function or service"
        for name, placed in plan.models.items()
    }
    identities = {path: _identity(path) for path in set(paths.values())}  # most models share the policy's folder
    return {name: identities[path] for name, path in paths.items()}


def _identity(path: str) -> str:
    """A folder is known by samples of its weights, since hashing them all would take minutes. Others, by their name."""
    files = sorted(Path(path).glob("*.safetensors")) + sorted(Path(path).glob("pytorch_model*.bin"))
    return hashlib.sha256(b"".join(map(_sampled, files))).hexdigest() if files else path


def _sampled(file: Path) -> bytes:
    size = file.stat().st_size
    with open(file, "rb") as stream:
        return b"".join(os.pread(stream.fileno(), 4096, size * index // 64) for index in range(64))


def export_settings(plan: Plan) -> list[str]:
    """What `export/` holds. A finished run is exported again if this changes."""
    return [
        f"{step.id} {plan.models[step.model].spec.settings.lora.export}"
        for step in plan.phases["export"]
        if isinstance(step, ModelStep) and step.kind in ("rewind", "export")
    ]


def check_data(directory: RunDirectory, fingerprints: dict[str, str]) -> None:
    for setting, stored in directory.metadata().get("data", {}).items():
        if fingerprints.get(setting, stored) != stored:
            raise Refusal(
                f"The data in runtime.{setting} has changed since the run in '{directory.path}' began, so its "
                "episodes would not go on where they stopped.\nPoint it at the original data, or start a new run."
                " If the file is the same and is not UTF-8, name its data.encoding."
                + (" With runtime.eval_data_path=null it goes on unevaluated." if setting == "eval_data_path" else "")
            )


def check_no_secret_is_missing(config: Config) -> None:
    for key, value, _ in walk(config):
        if REDACTED in str(value):
            raise Refusal(f"{key} held a secret, which was not stored. Give it again: {key}=...")


def _comparable(config: Config, plan: Plan) -> dict[str, object]:
    unused = tuple(f"models.{name}." for name in config.models if name not in plan.models)
    fixed = {key: value for key, value, rules in walk(config) if not rules.changeable and not key.startswith(unused)}
    # A file of code may move, and may be fixed.
    return {
        key: os.path.basename(value) if key.endswith((".op", ".function")) and value else value
        for key, value in fixed.items()
    }


def _without_variables(settings: dict[str, Any]) -> Any:
    """A secret may be rotated, or its variable unset by now."""
    return json.loads(re.sub(r"(?<!\\)\$\{oc\.env:\w+\}", REDACTED, json.dumps(settings)))
