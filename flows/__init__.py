"""This package decides when and where stages run. Only what `__all__` names is public."""

from flows.process import import_path  # noqa: F401  (first: it decides what `conf` and `stages` are)

# isort: split
from conf.errors import Refusal
from conf.load import load_config
from flows.launch.launcher import launch
from flows.process.environment import keep_off_the_proxy, turn_telemetry_off
from flows.process.errors import RunFailed

__all__ = ["Refusal", "RunFailed", "launch", "load_config"]

turn_telemetry_off()
keep_off_the_proxy()
