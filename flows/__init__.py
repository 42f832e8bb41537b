"""When and where stages run. Only what `__all__` names is public."""

from flows import siblings  # noqa: F401  (first: it decides what `conf` and `stages` are)

# isort: split
from conf.errors import Refusal
from conf.load import load_config
from flows.errors import RunFailed
from flows.launcher import launch
from flows.quiet import keep_off_the_proxy, turn_telemetry_off

__all__ = ["Refusal", "RunFailed", "launch", "load_config"]

turn_telemetry_off()
keep_off_the_proxy()
