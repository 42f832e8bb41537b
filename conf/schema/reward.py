"""A reward that is a function or a service instead of a model."""

from dataclasses import dataclass
from typing import Any

from conf.schema.setting import setting


@dataclass
class CallConfig:
    args: dict[str, Any] = setting({}, "Keyword arguments for the function.")
    timeout_s: float = setting(30.0, "The deadline for one sample's reward.", above=0, changeable=True)
