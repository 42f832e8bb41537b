"""A reward that is a function or a service instead of a model."""

from dataclasses import dataclass
from typing import Any

from conf.schema.setting import setting


@dataclass
class CallConfig:
    args: dict[str, Any] = setting({}, "Keyword arguments for the function, or further fields for the service.")
    timeout_s: float = setting(30.0, "The deadline for one sample's reward.", above=0, changeable=True)
    retries: int = setting(3, "Further tries at a service within that deadline.", at_least=0, changeable=True)
    outage_wait_s: float = setting(
        600.0,
        "How long a reward that cannot be reached is waited for. Then the run stops.",
        at_least=0,
        changeable=True,
    )
    headers_from_env: dict[str, str] = setting(
        {}, "From a service's HTTP headers to the environment variables that hold their values.", changeable=True
    )
