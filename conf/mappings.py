"""A dict of settings, nested or with dotted keys, as overrides."""

import re
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from conf.from_python import as_setting
from conf.keys import flattened
from conf.overrides import NAMED_ENTRIES, Override

DEFINING = re.compile(r"(path|function|url|op|judge\.rubric)")  # one of these makes a new name a model or a stage


def overrides_of(settings: Mapping[Any, Any]) -> list[Override]:
    """A `+` is needed only for a new model or stage that says nothing of what it is."""
    plain: Any = OmegaConf.to_container(settings, resolve=True) if isinstance(settings, DictConfig) else settings
    given = [(text.replace("+", "").lstrip("~"), text, value) for text, value in flattened(plain)]
    defined = {entry for key, _, _ in given if (entry := _entry_of(key)) and DEFINING.fullmatch(key[len(entry) + 1 :])}
    overrides = []
    for key, text, value in given:
        is_new = "+" in text or _entry_of(key) in defined
        overrides.append(Override(key, as_setting(key, value), adds=is_new, removes=text.startswith("~")))
    return overrides


def _entry_of(key: str) -> str | None:
    home = next((home for home in NAMED_ENTRIES if key.startswith(f"{home}.")), None)
    return home and f"{home}.{key[len(home) + 1 :].split('.')[0]}"
