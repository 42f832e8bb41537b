"""These settings say where a model's code runs, and what it may use there."""

from dataclasses import dataclass
from typing import Any

from conf.schema.setting import ConfigSection, changeable, setting

SANDBOXED_TOOLS = ("python", "shell")


@dataclass
class SandboxConfig(ConfigSection):
    backend: str = setting(
        "bubblewrap", "`bubblewrap`, `docker`, `podman`, `apptainer`, `sandbox_fusion`, or your own `file.py:Class`."
    )
    image: str | None = setting(None, "The image of a container. A Harbor task has its own.")
    url: str | None = changeable(None, "The address of a SandboxFusion server.")
    args: dict[str, Any] = setting({}, "Keyword arguments for your own class.")
    python: str | None = setting(
        None, "The Python inside, with its packages. Default: Rota's own without packages, or an image's `python3`."
    )
    read_only: list[str] = setting([], "Files and folders of this machine that a program may read, at the same paths.")
    env: dict[str, str] = setting({}, "Environment variables for a program. It gets none of yours.")
    network: bool = setting(False, "Let a program use this machine's network.")

    timeout_s: float = setting(10.0, "The limit for one test, or one call of `python` or `shell`.", above=0)
    memory_mb: int = setting(1024, "The memory of all of a sandbox's processes together.", at_least=32)
    processes: int = setting(64, "The most processes and threads in a sandbox.", at_least=8, at_most=2**15)
    disk_mb: int = setting(256, "What a sandbox's files may take.", at_least=1)
    output_mb: int = setting(16, "A program that prints more is stopped.", at_least=1, at_most=1024)
