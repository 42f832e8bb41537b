"""Writes imported settings as an experiment file, which needs neither ChatLearn's files nor their variables."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from conf.chatlearn.layer import literal
from conf.errors import Refusal
from conf.schema import Config, ModelConfig
from conf.schema.workflow import StageConfig
from conf.secrets import scrub

HEADER = "# @package _global_\n# Imported from ChatLearn. It holds its own workflow.\n"


def save_experiment(settings: Any, config: Config, names: list[str], target: str) -> str:
    """`settings` is `config` with its links between settings unresolved. Returns how to use the file."""
    defaults = asdict(Config())
    defaults["models"] = dict.fromkeys(settings["models"], asdict(ModelConfig()))
    for graph in ("stages", "eval"):
        defaults["workflow"][graph] = dict.fromkeys(settings["workflow"][graph], asdict(StageConfig()))
    tree = _changed(settings, defaults)
    # conf/config.yaml has values of its own for these.
    tree.setdefault("runtime", {})["colocation"] = settings["runtime"]["colocation"]
    for name in (name for name in names if name in settings["models"]):
        model = settings["models"][name]
        kept = {key: model[key] for key in ("path", "dtype")}
        tree.setdefault("models", {})[name] = kept | _changed(model, defaults["models"][name])
    if any(name.startswith("unknown_") for name in (*config.workflow.stages, *config.workflow.eval)):
        tree["workflow"]["blockers"] = literal(["Write the stages named `unknown_...`, then remove workflow.blockers."])
    body = yaml.safe_dump({"defaults": [{"override /workflow": None}, "_self_"], **tree}, sort_keys=False)
    file, text = Path(target).expanduser().absolute(), HEADER + scrub(body, config)
    try:
        if file.exists() and file.read_bytes() != text.encode():
            raise Refusal(f"chatlearn.save_as names '{file}', which exists. Remove it, or choose another name.")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode())
    except OSError as error:
        raise Refusal(f"'{file}' cannot be written: {error.strerror}.") from error
    if (file.parent.name, file.suffix) == ("experiment", ".yaml"):
        return f"Wrote {file}. Use it with: --config-dir {file.parent.parent} +experiment={file.stem}"
    return f"Wrote {file}. As DIR/experiment/NAME.yaml, it is used with: --config-dir DIR +experiment=NAME"


def _changed(tree: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _changed(value, defaults[key]) if isinstance(value, dict) and defaults.get(key) else value
        for key, value in tree.items()
        if key not in defaults or value != defaults[key]
    }
