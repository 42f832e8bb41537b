"""The model shapes that ship in `conf/model/`, so that planning needs no download."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml


@cache
def shipped_configs() -> dict[str, dict[str, Any]]:
    """From a model's path to its configuration, in the keys of transformers' `config.json`."""
    entries = [
        entry
        for file in sorted((Path(__file__).parent / "model").glob("*.yaml"))
        for entry in yaml.safe_load(file.read_text(encoding="utf-8"))
    ]
    return {path: entry["config"] for entry in entries for path in entry["paths"]}
