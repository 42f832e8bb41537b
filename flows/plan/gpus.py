"""`find_gpus` returns the GPUs of this machine that the installed torch can compute on, or why there are none."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from stages.engines.kinds import BF16_CAPABILITY

PROBE = Path(__file__).with_name("gpu_probe.py")
PROBE_TIMEOUT_S = 300  # torch's first import from a network file system takes minutes
DRIVER_FILE = Path("/dev/nvidiactl")
OLDEST_FOR_CUDA_13 = (7, 5)


@dataclass(frozen=True)
class Gpus:
    """`Gpus` are those that torch can use. `obstacle` is set where the machine has some, and torch can use none."""

    sizes: tuple[float, ...] = ()  # the bytes of each
    bf16: bool = True  # whether all of them compute in it
    obstacle: str | None = None  # the cause, and the command that mends it


def find_gpus(visible: str | None) -> Gpus:
    """Return the usable GPUs among those that `visible`, a value of CUDA_VISIBLE_DEVICES, names. None names all."""
    has_driver = shutil.which("nvidia-smi") or DRIVER_FILE.exists()
    if not has_driver or (visible is not None and visible.strip() in ("", "-1")):
        return Gpus()
    return _ask_torch(visible)


@cache
def _ask_torch(visible: str | None) -> Gpus:
    """Run the probe in a process of its own, which spares this one torch and a CUDA context."""
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    if visible is not None:
        environment["CUDA_VISIBLE_DEVICES"] = visible
    try:
        probe = subprocess.run(
            [sys.executable, "-P", str(PROBE)],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=PROBE_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return Gpus(obstacle=f"torch got no answer from the GPU in {PROBE_TIMEOUT_S} s. See what `nvidia-smi` says.")
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2] or f"status {probe.returncode}"
        return Gpus(obstacle=f"torch failed as it looked for a GPU ({cause}). To mend it: {_reinstall('auto')}")
    return read_report(json.loads(probe.stdout.splitlines()[-1]))


def read_report(report: dict[str, Any]) -> Gpus:
    """Return what the report of `gpu_probe.py` means for a run."""
    # Ray hands out the first GPUs, and CUDA numbers the fastest first. So an old card for the screen is left out.
    usable = list(takewhile(lambda gpu: not gpu["error"], report["gpus"]))
    if any(not gpu["error"] for gpu in report["gpus"][len(usable) :]):
        unusable = report["gpus"][len(usable)]
        raise Refusal(
            f"torch cannot compute on GPU {len(usable)} of those that it sees, {unusable['name']} "
            f"({unusable['error']}), and Rota cannot skip it to reach those after it.\n"
            "Name only the others in CUDA_VISIBLE_DEVICES, by the UUIDs of `nvidia-smi -L`, or set cluster.device=cpu."
        )
    if not usable:
        return Gpus(obstacle=_obstacle(report))
    bf16 = all(tuple(gpu["capability"]) >= BF16_CAPABILITY for gpu in usable)
    return Gpus(tuple(float(gpu["bytes"]) for gpu in usable), bf16)


def _obstacle(report: dict[str, Any]) -> str:
    torch = f"torch {report['torch']}"
    if not report["cuda"]:
        release = report["torch"].partition("+")[0]
        pip = f"{shlex.quote(sys.executable)} -m pip"
        # With `==`, pip would take a `+cpu` build that it finds for the same release.
        mend = f"{pip} uninstall -y torch && {pip} install torch==={release}"
        return f"The installed {torch} was built without CUDA. To mend it: {mend}"
    if not report["gpus"]:
        cause = report["warning"] or "CUDA lists none, so see `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        return (
            f"The installed {torch}, built for CUDA {report['cuda']}, finds no GPU ({cause}). "
            f"If the driver is older than that CUDA, update it, or take the torch that suits it: {_reinstall('auto')}"
        )
    gpu = report["gpus"][0]
    backend = "cu126" if tuple(gpu["capability"]) < OLDEST_FOR_CUDA_13 else "auto"
    return f"The installed {torch} cannot compute on {gpu['name']} ({gpu['error']}). To mend it: {_reinstall(backend)}"


def _reinstall(backend: str) -> str:
    """Return a command that uses uv, since pip cannot choose among torch's builds for each CUDA."""
    python = shlex.quote(sys.executable)
    install = f"pip install --reinstall-package torch torch --torch-backend={backend}"
    return f"{python} -m pip install uv && {python} -m uv {install}"
