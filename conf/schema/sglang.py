"""These settings are for the SGLang server behind a generator."""

from dataclasses import dataclass

from conf.schema.setting import ConfigSection, changeable


@dataclass
class SglangConfig(ConfigSection):
    python: str | None = changeable(
        None, "The interpreter that has SGLang. Default: `$ROTA_SGLANG_PYTHON`, or the worker's."
    )
    memory_fraction: float = changeable(0.7, "The share of a GPU for weights and KV cache.", above=0, at_most=1)
    args: list[str] = changeable([], "Further flags for `sglang.launch_server`.")
