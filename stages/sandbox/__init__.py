"""A model's code runs in a `Sandbox`. `open_sandbox` makes one of the kind that `sandbox.backend` names."""

from stages.sandbox.backends import open_sandbox
from stages.sandbox.base import Result, Sandbox, SandboxAway

__all__ = ["Result", "Sandbox", "SandboxAway", "open_sandbox"]
