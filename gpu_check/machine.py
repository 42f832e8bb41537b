"""A `Machine` has this machine's GPUs and packages, and says which checks can run on it."""

import os
import platform
import subprocess
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from conf.errors import Refusal
from conf.schema import ModelConfig
from gpu_check.checks import REQUIRED, Check
from gpu_check.ranks import ROOT, RankFailure, Ranks
from stages.engines.kinds import BF16_CAPABILITY

LEAST_FREE_BYTES = 2**30
PROBE_S = 120


class Unusable(Exception):
    """No check can run on this machine."""


@dataclass(frozen=True)
class FoundGpu:
    name: str
    capability: tuple[int, int]
    total_bytes: int


@dataclass(frozen=True)
class Machine:
    gpus: list[FoundGpu]
    free_bytes: int  # on the first GPU
    versions: dict[str, str]

    def obstacle(self, check: Check) -> str | None:
        """Return why `check` cannot run here, or None if it can."""
        if len(self.gpus) < check.gpus:
            return f"needs {check.gpus} GPUs"
        for need in check.needs:
            if need == "bf16":
                if any(gpu.capability < BF16_CAPABILITY for gpu in self.gpus[: check.gpus]):
                    return "needs bf16, which GPUs have from compute capability 8.0"
            elif need == "sglang":
                return _sglang_obstacle()
            elif not find_spec(need):
                return f"needs {need}"
        return None


def find_machine() -> Machine:
    """Raise `Unusable`, with one line that says why, unless torch can compute on a GPU here."""
    with closing(Ranks(1)) as probe:
        try:
            (found,) = probe.call("gpu_check.on_gpu.probe:describe", {}, PROBE_S)
        except RankFailure as failure:
            raise Unusable(f"torch cannot compute on a GPU here: {failure}") from None
    if "obstacle" in found:
        raise Unusable(found["obstacle"])
    if found["free_bytes"] < LEAST_FREE_BYTES:
        raise Unusable("the first GPU has under 1 GiB free. Name a free one in CUDA_VISIBLE_DEVICES.")
    return Machine([FoundGpu(**gpu) for gpu in found["gpus"]], found["free_bytes"], _versions() | found["versions"])


def _versions() -> dict[str, str]:
    versions = {}
    with suppress(OSError, subprocess.SubprocessError):
        describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
        versions["Rota"] = subprocess.check_output(describe, text=True, stderr=subprocess.DEVNULL, timeout=10).strip()
    versions["Python"] = platform.python_version()
    for package in (*REQUIRED, "peft", "sglang", "liger-kernel", "triton"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    with suppress(OSError):
        versions["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    return versions


def _sglang_obstacle() -> str | None:
    try:
        from stages.backends.sglang.interpreter import check_compilers, check_sglang
    except ModuleNotFoundError as error:
        return f"needs SGLang, and {error.name} for Rota's client of it"
    try:
        check_sglang(ModelConfig())
    except Refusal:
        return "needs SGLang, here or in $ROTA_SGLANG_PYTHON"
    try:
        check_compilers(os.environ)
    except Refusal:
        return "needs nvcc and a C++ compiler"
    return None
