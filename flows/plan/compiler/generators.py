"""Chooses a generator's engine, and gives the reason that the plan shows."""

from typing import NamedTuple

from conf.errors import Refusal
from conf.schema import ModelConfig
from flows.plan.estimates.footprint import GIB
from flows.plan.types import Hardware
from stages.backends.sglang.support import serving_obstacle
from stages.engines.kinds import Kind, resolve_dtype
from stages.model_files.folders import config_at_hand

SMALLEST_GPU_GIB = 9  # the plan allows 6 GiB for the server's and the worker's processes alone


class EngineChoice(NamedTuple):
    kind: Kind
    reason: str


def choose_engine(model: ModelConfig, hardware: Hardware) -> EngineChoice:
    if model.engine != "auto":
        return EngineChoice("sglang" if model.engine == "sglang" else "sampler", f"its engine is set to {model.engine}")
    if hardware.device == "cpu":
        return EngineChoice("sampler", "the slots are CPUs")
    install = hardware.sglang.get(model.sglang.python)
    architectures = install.architectures if install else None
    if obstacle := serving_obstacle(_config_of(model), resolve_dtype(model, hardware.bf16), architectures):
        return EngineChoice("sampler", obstacle)
    if install is None:
        return EngineChoice("sglang", "no such GPUs are at hand, so SGLang is taken to be installed with them")
    if install.is_misnamed:  # the checks before a launch refuse it
        return EngineChoice("sglang", "an interpreter is named for it")
    if install.obstacle:
        return EngineChoice("sampler", install.obstacle)
    if hardware.slot_bytes and hardware.slot_bytes < SMALLEST_GPU_GIB * GIB:
        return EngineChoice("sampler", f"a GPU of under {SMALLEST_GPU_GIB} GiB has no room for SGLang's server")
    return EngineChoice("sglang", "SGLang is installed, and can serve it")


def _config_of(model: ModelConfig) -> dict[str, object]:
    """Returns the model's `config.json`, or nothing while it is not at hand. A launch fetches it, and plans again."""
    try:
        return (config_at_hand(model) if model.path and not model.is_callable else None) or {}
    except Refusal:  # the checks of a run say what is wrong with it
        return {}
