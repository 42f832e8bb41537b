"""The Python environment that has SGLang, which need not be the worker's."""

import os
import shutil
import subprocess
import sys

from conf.errors import Refusal
from conf.schema import ModelConfig

PROBE = """
import importlib.metadata, importlib.util
if importlib.util.find_spec("sglang"):
    print("torch", importlib.metadata.version("torch"))
"""
MEND = (
    "Install it with `pip install 'rota-rlhf[sglang]'`, or name an interpreter that has it in the model's\n"
    "sglang.python or in $ROTA_SGLANG_PYTHON, or set the model's engine=torch."
)


def sglang_python(settings: ModelConfig) -> str:
    name = settings.sglang.python or os.environ.get("ROTA_SGLANG_PYTHON") or sys.executable
    found = shutil.which(os.path.expanduser(name))
    if not found:
        raise Refusal(f"SGLang's interpreter '{name}' is not a program here.\n{MEND}")
    return os.path.abspath(found)  # not resolved: a virtual environment's interpreter is a link


def server_torch_version(settings: ModelConfig) -> str:
    """Raises `Refusal` if the interpreter has no SGLang. It imports neither package, so it is quick."""
    python = sglang_python(settings)
    try:
        probe = subprocess.run(
            [python, "-c", PROBE], capture_output=True, text=True, timeout=60, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Refusal(f"SGLang's interpreter '{python}' does not run ({type(error).__name__}).\n{MEND}") from None
    words = probe.stdout.split()
    if probe.returncode or words[-2:-1] != ["torch"]:
        raise Refusal(f"'{python}' has no SGLang.\n{MEND}")
    return words[-1]


def check_sglang(settings: ModelConfig) -> None:
    server_torch_version(settings)
