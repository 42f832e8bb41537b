"""What a worker process must know of its machine before torch starts: its device, and the network's variables."""

import os
import subprocess
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.schema import NetworkConfig


def local_device(visible: str | None, assigned: str) -> int:
    """The number that CUDA gives the assigned GPU, in a process whose CUDA_VISIBLE_DEVICES is `visible`."""
    if visible is None:
        return int(assigned)
    names = [name.strip() for name in visible.split(",")]
    if assigned not in names:
        raise Refusal(f"Ray assigned GPU {assigned}, but this worker sees only CUDA_VISIBLE_DEVICES={visible}.")
    return names.index(assigned)


def claim_gpu(assigned: str) -> int:
    """Hides all other GPUs, unless the site has told Ray to leave them visible. Gives the local number."""
    if not os.environ.get("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"):
        os.environ["CUDA_VISIBLE_DEVICES"] = assigned
    return local_device(os.environ.get("CUDA_VISIBLE_DEVICES"), assigned)


def library_options(network: NetworkConfig) -> dict[str, Any]:
    """For Ray, as it starts an actor: the loader reads its path only as a process starts."""
    folder = network.library_dir
    return {"runtime_env": {"env_vars": {"LD_LIBRARY_PATH": f"{folder}:${{LD_LIBRARY_PATH}}"}}} if folder else {}


def apply_network(network: NetworkConfig, single_node: bool) -> None:
    """The settings win over the profile script, which may itself read them."""
    chosen = {
        name: str(value) for name, value in (network.env | (network.single_node_env if single_node else {})).items()
    }
    os.environ.update(chosen)
    if script := profile_script(network, single_node):
        os.environ.update(_variables_after(script) | chosen)


def profile_script(network: NetworkConfig, single_node: bool) -> str | None:
    """A site may install its network plugin, and the script in it, only for jobs of several nodes."""
    script, folder = network.profile_script, network.library_dir
    if single_node and script and folder and Path(script).is_relative_to(folder) and not Path(script).exists():
        return None
    return script


def _variables_after(script: str) -> dict[str, str]:
    command = ["bash", "-c", 'set -a; source "$0" >&2 && env -0', script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    if result.returncode:
        raise Refusal(f"network.profile_script failed on {os.uname().nodename}: {result.stderr.strip()}")
    return dict(entry.split("=", 1) for entry in result.stdout.split("\0") if "=" in entry)
