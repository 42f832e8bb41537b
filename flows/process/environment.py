"""These variables keep Ray, Prefect and the hub's client from contacting outside addresses on their own."""

import os
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

TELEMETRY_OFF = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# For one machine only: a cluster of several hosts must not have these.
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def turn_telemetry_off() -> None:
    os.environ.update(TELEMETRY_OFF)


def keep_off_the_proxy(*hosts: str) -> None:
    """Add loopback and `hosts` to `no_proxy`, or HTTP clients would send their credentials to the site's proxy."""
    proxies = urllib.request.getproxies_environment()
    exempt = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if proxies and exempt != ["*"]:
        exempt += [host for host in ("localhost", "127.0.0.1", "::1", *hosts) if host not in exempt]
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(exempt)


def home_for_ray(folder: Path) -> dict[str, str]:
    """Make a home folder for Ray. Without the file in it, Ray's head asks three clouds' metadata services."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(folder), "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", os.path.expanduser("~/.local"))}


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
