"""This module reads the YAML files that ship in `conf/`, each once."""

from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from yaml import safe_load

CONF_DIR = Path(__file__).parent


@cache
def shipped_settings(file: Path) -> Any:
    """Return a shipped file of settings as it is written, with no `${...}` resolved. The result is shared."""
    return OmegaConf.to_container(OmegaConf.load(file))


@cache
def shipped_configs() -> dict[str, dict[str, Any]]:
    """Return the `config.json` of each model in `conf/model/` by its path, so that planning needs no download."""
    entries = [entry for file in sorted(CONF_DIR.glob("model/*.yaml")) for entry in safe_load(file.read_bytes())]
    return {path: entry["config"] for entry in entries for path in entry["paths"]}
