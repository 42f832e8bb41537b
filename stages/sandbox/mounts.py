"""This module decides what a bubblewrap sandbox sees of the machine: its programs, one Python, and little else."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from conf.errors import Refusal
from conf.schema.sandbox import SandboxConfig
from stages.sandbox.base import MB

FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
# /usr is not mounted whole, since /usr/src and /usr/local often hold a project and its data.
SYSTEM = (*(f"/usr/{name}" for name in FOLDERS), *(f"/{name}" for name in FOLDERS[:5]))
SYSTEM_SETTINGS = ("/etc/alternatives", "/etc/ld.so.cache")
NETWORK_SETTINGS = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs")
HOME, WORKSPACE, PYTHON_LINKS = "/home/sandbox", "/workspace", "/run/rota/bin"
SHARED_MEMORY_MB = 64
DESCRIBE_PYTHON = "import json, sys; print(json.dumps([sys.prefix, sys.base_prefix]))"


class Python(NamedTuple):
    executable: str
    folders: tuple[str, ...]  # what it needs to run
    hidden: tuple[str, ...] = ()  # packages inside `folders`


@cache
def own_python() -> Python:
    """Return the Python that runs Rota, without its packages, which may hold data sets and their answers."""
    executable = Path(sys.executable).resolve()
    prefix = Path(sys.base_prefix).resolve()
    packages = {folder.resolve() for folder in prefix.glob("lib*/python*/site-packages")}
    return Python(str(executable), _installation(prefix), tuple(map(str, sorted(packages))))


@cache
def users_python(executable: str) -> Python:
    try:
        described = subprocess.run([executable, "-I", "-c", DESCRIBE_PYTHON], capture_output=True, check=True)
        prefix, base = map(Path, json.loads(described.stdout))
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise Refusal(f"sandbox.python is '{executable}', which does not run as a Python: {error}.") from None
    folders = (*_installation(base), *_installation(base.resolve()))
    if prefix != base:  # a virtual environment
        folders += (*_installation(prefix), str(prefix / "pyvenv.cfg"))
    return Python(executable, folders)


def python_of(settings: SandboxConfig) -> Python:
    return users_python(settings.python) if settings.python else own_python()


def visible_paths(settings: SandboxConfig) -> list[str]:
    """Return the machine's paths that a program can read, with each folder before what lies in it."""
    paths = [*SYSTEM, *SYSTEM_SETTINGS, *own_python().folders, *python_of(settings).folders, *settings.read_only]
    return sorted(filter(os.path.exists, {*paths, *(NETWORK_SETTINGS if settings.network else ())}))


def search_path(settings: SandboxConfig) -> str:
    first = os.path.dirname(settings.python) if settings.python else PYTHON_LINKS
    return f"{first}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"


def mount_options(settings: SandboxConfig) -> list[str]:
    """Return the options of `bwrap` for the file system. All that can be written lies on one disk in memory."""
    paths, python = visible_paths(settings), python_of(settings)
    options = ["--size", str(settings.disk_mb * MB), "--perms", "0777", "--tmpfs", "/"]
    own = [*paths, *(f"{folder}/x" for folder in (HOME, WORKSPACE, PYTHON_LINKS, "/tmp", "/var/tmp"))]
    for folder in sorted({str(parent) for path in own for parent in Path(path).parents} - {"/"}):
        options += ["--perms", "0777", "--dir", folder]
    for path in paths:
        if path in SYSTEM and os.path.islink(path):
            options += ["--symlink", os.readlink(path), path]
        else:
            options += ["--ro-bind", path, path]
    is_another = not set(own_python().folders) & set(python.folders)
    for packages in own_python().hidden if is_another else python.hidden:
        options += ["--tmpfs", packages, "--remount-ro", packages]
    for name in ("python", "python3"):
        options += ["--symlink", python.executable, f"{PYTHON_LINKS}/{name}"]
    shared_memory = ["--size", str(min(SHARED_MEMORY_MB, settings.disk_mb) * MB), "--perms", "1777", "--tmpfs"]
    return [*options, "--proc", "/proc", "--dev", "/dev", *shared_memory, "/dev/shm", "--remount-ro", "/dev"]


def _installation(prefix: Path) -> tuple[str, ...]:
    return tuple(str(prefix / name) for name in ("bin", "lib", "lib64"))
