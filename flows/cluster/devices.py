"""A worker sets up its device and the network's variables with these functions, before torch starts."""

import os
import subprocess
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.schema import NetworkConfig


def local_device(visible: str | None, assigned: str) -> int:
    """Return the number that CUDA gives the assigned GPU, in a process whose CUDA_VISIBLE_DEVICES is `visible`."""
    if visible is None:
        return int(assigned)
    names = [name.strip() for name in visible.split(",")]
    if assigned not in names:
        raise Refusal(f"Ray assigned GPU {assigned}, but this worker sees only CUDA_VISIBLE_DEVICES={visible}.")
    return names.index(assigned)


def claim_gpu(assigned: str) -> int:
    """Hide all other GPUs, unless the site has told Ray to leave them visible, and return the local number."""
    if not os.environ.get("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"):
        os.environ["CUDA_VISIBLE_DEVICES"] = assigned
    return local_device(os.environ.get("CUDA_VISIBLE_DEVICES"), assigned)


def library_options(network: NetworkConfig) -> dict[str, Any]:
    """Return an actor's options for `network.library_dir`. The loader reads its path only as a process starts."""
    folder = network.library_dir
    return {"runtime_env": {"env_vars": {"LD_LIBRARY_PATH": f"{folder}:${{LD_LIBRARY_PATH}}"}}} if folder else {}


def apply_network(network: NetworkConfig, single_node: bool) -> None:
    """Set the network's variables. The settings win over the profile script, which may itself read them."""
    given = network.env | network.single_node_env if single_node else network.env
    chosen = {name: str(value) for name, value in given.items()}
    os.environ.update(chosen)
    if script := profile_script(network, single_node):
        os.environ.update(_variables_after(script) | chosen)


def profile_script(network: NetworkConfig, single_node: bool) -> str | None:
    """Return the script to source. A site may install it, with its plugin, only for jobs of several nodes."""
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


def use_device(local: int | None) -> None:
    """Make the claimed GPU current, which each thread must do for itself. A CPU's slot has None."""
    if local is not None:
        import torch

        torch.cuda.set_device(local)
