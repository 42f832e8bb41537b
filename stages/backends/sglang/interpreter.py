"""This module inspects the Python environment that has SGLang, which need not be the worker's."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.schema import Config, ModelConfig

RELEASE = "0.5.23"
# Importing SGLang's registry of models takes a minute, so the names are read from the files that it would import.
PROBE = r"""
import importlib.metadata, importlib.util, json, pathlib, re
if package := importlib.util.find_spec("sglang"):
    files = [file for root in package.submodule_search_locations for file in pathlib.Path(root).glob("srt/models/*.py")]
    entries = [re.findall(r"^EntryClass = (\[[^]]*|\w+)", file.read_text("utf-8"), re.MULTILINE) for file in files]
    names = re.findall(r"\w+", " ".join(sum(entries, [])))
    print(json.dumps({"torch": importlib.metadata.version("torch"), "architectures": names}))
"""
NVIDIA_PROBE = """
import importlib.util
package = importlib.util.find_spec("nvidia")
print(*(package.submodule_search_locations if package else ()), sep="\\n")
"""
DEFAULT_NVCC = "/usr/local/cuda/bin/nvcc"
INSTALL = f"{shlex.quote(sys.executable)} -m pip install sglang=={RELEASE}"
ADVICE = (
    f"Install it with `{INSTALL}`, or name an interpreter that has it in the model's\n"
    "sglang.python or in $ROTA_SGLANG_PYTHON, or set the model's engine=torch."
)


@dataclass(frozen=True)
class Install:
    architectures: frozenset[str] | None = None  # the model classes that SGLang implements
    obstacle: str | None = None  # why no server can start on a GPU
    is_misnamed: bool = False  # whether the user named this interpreter for SGLang, and it has none


def find_installs(config: Config) -> dict[str | None, Install]:
    """Return what this machine has of SGLang, by each `sglang.python` of the models with `engine=auto`."""
    environment = os.environ | {name: str(value) for name, value in config.network.env.items()}
    models = {model.sglang.python: model for model in config.models.values() if model.engine == "auto"}
    return {python: _find_install(model, environment) for python, model in models.items()}


def _find_install(settings: ModelConfig, environment: Mapping[str, str]) -> Install:
    try:
        architectures = frozenset(_inspect(sglang_python(settings))["architectures"])
    except Refusal:
        obstacle = f"SGLang is not installed (`{INSTALL}` adds it)"
        return Install(obstacle=obstacle, is_misnamed=bool(named_python(settings)))
    return Install(architectures, _missing_compiler(environment))


def named_python(settings: ModelConfig) -> str | None:
    return settings.sglang.python or os.environ.get("ROTA_SGLANG_PYTHON")


def sglang_python(settings: ModelConfig) -> str:
    name = named_python(settings) or sys.executable
    found = shutil.which(os.path.expanduser(name))
    if not found:
        raise Refusal(f"SGLang's interpreter '{name}' is not a program here.\n{ADVICE}")
    return os.path.abspath(found)  # not resolved: a virtual environment's interpreter is a link


def check_sglang(settings: ModelConfig) -> str:
    """Refuse an interpreter that has no SGLang, and return the version of its torch. Neither package is imported."""
    return str(_inspect(sglang_python(settings))["torch"])


def cuda_runtime_folders(settings: ModelConfig) -> list[str]:
    """Return where pip has put libcudart for this interpreter."""
    packages = filter(None, _run(sglang_python(settings), NVIDIA_PROBE).stdout.splitlines())
    return sorted({str(file.parent) for package in packages for file in Path(package).glob("*/lib/libcudart.so.*")})


def check_compilers(environment: Mapping[str, str]) -> None:
    if missing := _missing_compiler(environment):
        raise Refusal(f"{missing}. The model's engine=torch needs no compiler.")


def _missing_compiler(environment: Mapping[str, str]) -> str | None:
    """Return which compiler is missing, if any. SGLang builds kernels as it starts on CUDA."""
    search_path = environment.get("PATH")
    toolkit = environment.get("CUDA_HOME") or environment.get("CUDA_PATH")
    nvcc = f"{toolkit}/bin/nvcc" if toolkit else shutil.which("nvcc", path=search_path) or DEFAULT_NVCC
    needs = {
        nvcc: "Install the CUDA 13 toolkit, and put its nvcc on PATH or name its folder in CUDA_HOME",
        environment.get("CXX", "c++"): "Install g++, or name a C++ compiler in CXX",
    }
    for command, advice in needs.items():
        program = command.partition(" ")[0]  # as in CXX="ccache g++"
        if not shutil.which(program, path=search_path):
            return f"SGLang compiles GPU kernels as it starts, and '{program}' is not a program here. {advice}"
    return None


def _inspect(python: str) -> dict[str, Any]:
    probe = _run(python, PROBE)
    last_line = probe.stdout.strip().rpartition("\n")[2]
    if probe.returncode or not last_line.startswith('{"torch"'):
        raise Refusal(f"'{python}' has no SGLang.\n{ADVICE}")
    return dict(json.loads(last_line))


def _run(python: str, program: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [python, "-c", program], capture_output=True, text=True, timeout=60, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Refusal(f"SGLang's interpreter '{python}' does not run ({type(error).__name__}).\n{ADVICE}") from None
