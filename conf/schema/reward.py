"""These settings are for a reward that is a function, a service or a judge."""

from dataclasses import dataclass
from typing import Any

from conf.schema.setting import ConfigSection, changeable, setting

OPENAI_KEY = "OPENAI_API_KEY"


@dataclass
class CallConfig(ConfigSection):
    args: dict[str, Any] = setting({}, "Keyword arguments for the function, or further fields for the service.")
    style: str = setting(
        "auto",
        "Whose way of calling a function follows. `auto` tells it from the parameters.",
        choices=("auto", "rota", "trl", "verl", "verl_batch", "openrlhf"),
    )
    columns: dict[str, str] = setting(
        {}, "From a parameter of another system's function to the data's column for it, with dots for nested keys."
    )
    batch_size: int = setting(32, "The most samples in one call of a batch function. A group stays whole.", at_least=1)
    concurrency: int = changeable(
        32, "The most calls of an async function or a service in flight in each process.", at_least=1, at_most=1024
    )
    timeout_s: float = changeable(30.0, "The deadline for one sample's reward.", above=0)
    retries: int = changeable(3, "Further tries at a service within that deadline.", at_least=0)
    outage_wait_s: float = changeable(
        600.0, "How long a reward that cannot be reached is waited for. Then the run stops.", at_least=0
    )
    headers_from_env: dict[str, str] = changeable(
        {}, "From a service's HTTP headers to the environment variables that hold their values."
    )


@dataclass
class JudgeConfig(ConfigSection):
    rubric: str | None = setting(
        None, "What to judge by, as text or a file. With it, the model at `url` or `path` is an LLM that judges."
    )
    model: str | None = setting(
        None, "With `url`, the endpoint's name for its model. Without, a model of the run whose `path` to take."
    )
    min_score: int = setting(0, "The verdict for the worst response.")
    max_score: int = setting(10, "The verdict for the best response.")
    columns: list[str] = setting([], "The data's columns that the judge sees too, such as a reference answer.")
    group: bool = setting(
        False, "Show it a group's responses in one call, shuffled, to score against each other. Not in an evaluation."
    )
    api_key_env: str | None = changeable(
        None,
        "The environment variable that holds the endpoint's key. Default: `OPENAI_API_KEY`, for its own host only.",
    )
