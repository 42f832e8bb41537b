"""The SGLang server behind a generator."""

from dataclasses import dataclass

from conf.schema.setting import ConfigSection, setting


@dataclass
class SglangConfig(ConfigSection):
    python: str | None = setting(
        None, "The interpreter that has SGLang. Default: `$ROTA_SGLANG_PYTHON`, or the worker's.", changeable=True
    )
    memory_fraction: float = setting(
        0.7, "The share of a GPU for weights and KV cache.", above=0, at_most=1, changeable=True
    )
    args: list[str] = setting([], "Further flags for `sglang.launch_server`.", changeable=True)
