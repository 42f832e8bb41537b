"""This module finds the class that `sandbox.backend` names, and tries it before a run depends on it."""

import inspect
import os
from typing import Any

from conf.errors import Refusal, suggest
from conf.schema.sandbox import SandboxConfig
from stages.sandbox.base import Sandbox, SandboxAway, machine_faults_as_outages
from stages.user_code import import_object

BUILT_IN = {
    "bubblewrap": "stages.sandbox.bubblewrap:Bubblewrap",
    "docker": "stages.sandbox.containers:Docker",
    "podman": "stages.sandbox.containers:Podman",
    "apptainer": "stages.sandbox.apptainer:Apptainer",
    "sandbox_fusion": "stages.sandbox.fusion:SandboxFusion",
}
PROBE_S = 60.0


def backend_of(settings: SandboxConfig) -> type[Sandbox]:
    name = settings.backend
    if ":" not in name and name not in BUILT_IN:
        raise Refusal(f"sandbox.backend cannot be '{name}'. {suggest(name, BUILT_IN)} Your own is `file.py:Class`.")
    found = import_object(BUILT_IN.get(name, name))
    if not (inspect.isclass(found) and issubclass(found, Sandbox)) or inspect.isabstract(found):
        raise Refusal(f"sandbox.backend is '{name}', which is no subclass of stages.sandbox.Sandbox with a `run`.")
    return found


def open_sandbox(settings: SandboxConfig) -> Sandbox:
    """Return a new sandbox, or raise `SandboxAway`."""
    backend: Any = backend_of(settings)
    with machine_faults_as_outages():
        sandbox: Sandbox = backend(settings, **settings.args)
    return sandbox


def check_settings(settings: SandboxConfig, needs_state: str = "") -> None:
    """Refuse settings that cannot work. `needs_state` names the feature that keeps files in the sandbox, if any."""
    backend, defaults = backend_of(settings), SandboxConfig()
    for name in backend.ignores:
        if getattr(settings, name) != getattr(defaults, name):
            raise Refusal(f"sandbox.{name} would do nothing with sandbox.backend={settings.backend}.")
    if needs_state and not backend.keeps_state:
        raise Refusal(
            f"{needs_state} keeps files and processes from one call to the next, and sandbox.backend="
            f"{settings.backend} starts empty for each. Choose another back end."
        )
    for path in settings.read_only:
        if not os.path.exists(path):
            raise Refusal(f"sandbox.read_only names '{path}', which does not exist.")
    backend.check(settings)


def probe(settings: SandboxConfig, needs_state: str = "") -> None:
    """Refuse a sandbox in which a Python program cannot read its input and print, since every sample would fail."""
    check_settings(settings, needs_state)
    try:
        with open_sandbox(settings) as sandbox:
            result = sandbox.run([sandbox.python, "-c", "print(int(input()) * 7)"], b"6\n", PROBE_S)
    except SandboxAway as away:
        raise Refusal(str(away)) from None
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"sandbox.backend={settings.backend} has failed: {type(error).__name__}: {error}") from error
    if not result.succeeded or result.stdout.strip() != b"42":
        raise Refusal(f"Python does not work in the sandbox ({result.ending}): {result.last_words}")
