"""The Python environment that has SGLang, which need not be the worker's."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from conf.errors import Refusal
from conf.schema import ModelConfig

PROBE = """
import importlib.metadata, importlib.util
if importlib.util.find_spec("sglang"):
    print("torch", importlib.metadata.version("torch"))
"""
NVIDIA_PROBE = """
import importlib.util
package = importlib.util.find_spec("nvidia")
print(*(package.submodule_search_locations if package else ()), sep="\\n")
"""
DEFAULT_NVCC = "/usr/local/cuda/bin/nvcc"
ADVICE = (
    "Install it with `pip install 'rota-rlhf[sglang]'`, or name an interpreter that has it in the model's\n"
    "sglang.python or in $ROTA_SGLANG_PYTHON, or set the model's engine=torch."
)


def sglang_python(settings: ModelConfig) -> str:
    name = settings.sglang.python or os.environ.get("ROTA_SGLANG_PYTHON") or sys.executable
    found = shutil.which(os.path.expanduser(name))
    if not found:
        raise Refusal(f"SGLang's interpreter '{name}' is not a program here.\n{ADVICE}")
    return os.path.abspath(found)  # not resolved: a virtual environment's interpreter is a link


def server_torch_version(settings: ModelConfig) -> str:
    """Raises `Refusal` if the interpreter has no SGLang. It imports neither package, so it is quick."""
    python = sglang_python(settings)
    probe = _run(python, PROBE)
    words = probe.stdout.split()
    if probe.returncode or words[-2:-1] != ["torch"]:
        raise Refusal(f"'{python}' has no SGLang.\n{ADVICE}")
    return words[-1]


def check_sglang(settings: ModelConfig) -> None:
    server_torch_version(settings)


def cuda_runtime_folders(settings: ModelConfig) -> list[str]:
    """Where pip has put libcudart for this interpreter."""
    packages = filter(None, _run(sglang_python(settings), NVIDIA_PROBE).stdout.splitlines())
    return sorted({str(file.parent) for package in packages for file in Path(package).glob("*/lib/libcudart.so.*")})


def check_compilers(environment: Mapping[str, str]) -> None:
    """On CUDA, SGLang builds kernels as it starts. The compilers are looked for where it looks for them."""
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
            raise Refusal(
                f"SGLang compiles GPU kernels as it starts, and '{program}' is not a program here.\n"
                f"{advice}. The model's engine=torch needs no compiler."
            )


def _run(python: str, program: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [python, "-c", program], capture_output=True, text=True, timeout=60, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Refusal(f"SGLang's interpreter '{python}' does not run ({type(error).__name__}).\n{ADVICE}") from None
