"""This module reads the shapes of the models that ship in `conf/model/`."""

from functools import cache
from pathlib import Path
from typing import Any

from yaml import safe_load

CONF_DIR = Path(__file__).parent


@cache
def shipped_configs() -> dict[str, dict[str, Any]]:
    """Return the `config.json` of each model in `conf/model/` by its path, so that planning needs no download."""
    entries = [entry for file in sorted(CONF_DIR.glob("model/*.yaml")) for entry in safe_load(file.read_bytes())]
    return {path: entry["config"] for entry in entries for path in entry["paths"]}
