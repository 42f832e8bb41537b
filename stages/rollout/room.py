"""This module says which nodes take rollouts, and how many each has room for. The plan and the run both ask it."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from conf.keys import leaves
from conf.schema import Config
from conf.schema.sandbox import SandboxConfig
from stages.processes.remote import Node
from stages.sandbox.base import MB

FORK_BYTES = 16 * MB  # what a rollout's process is taken to share with no other, unless more is measured
IDLE_SANDBOX_BYTES = 10 * MB
# A sandbox's time limit is by the clock. Rollouts mostly wait for the policy, so a few can share a core.
SANDBOXES_PER_CORE = 4
URL_HOST = re.compile(r"://(?:[^/@\s]*@)?(\[[^\]]*\]|[^/:?#\s]*)")


class Room(NamedTuple):
    running: int  # the most rollouts that go on at once
    held: int  # the most that have processes, with the paused ones
    bound: str  # the cause of `running`: `cores`, `memory` or `rollout.concurrency`


class Cost(NamedTuple):
    """A `Cost` is what one rollout may take of its node."""

    running_bytes: float
    paused_bytes: float
    per_core: int | None  # the most that run on one core

    @classmethod
    def of(cls, config: Config, process_bytes: float = 0) -> "Cost":
        rollout = config.rollout
        processes = 2 if rollout.environment and (rollout.tools or rollout.mcp_servers) else 1
        own = processes * max(process_bytes, FORK_BYTES)
        sandbox = sandbox_bytes(config.sandbox) if rollout.uses_a_sandbox else 0
        return cls(own + sandbox, own + IDLE_SANDBOX_BYTES, SANDBOXES_PER_CORE) if sandbox else cls(own, own, None)


def sandbox_bytes(sandbox: SandboxConfig) -> int:
    """Return the most that a sandbox takes of its node's memory, which holds its files too."""
    return 0 if sandbox.backend == "sandbox_fusion" else (sandbox.memory_mb + sandbox.disk_mb) * MB


def room_for(config: Config, cost: Cost, cores: int | None, spare_bytes: float | None) -> Room:
    """Return a node's room, which is at least one rollout. What is unknown sets no bound."""
    most = config.rollout.concurrency
    bounds = {"rollout.concurrency": most}
    if cost.per_core and cores:
        bounds["cores"] = cost.per_core * cores
    if spare_bytes is not None:
        keeps_half_for_paused = config.sampling.tokens_per_round and cost.paused_bytes < cost.running_bytes
        bounds["memory"] = max(math.floor(spare_bytes / (2 if keeps_half_for_paused else 1) / cost.running_bytes), 1)
    bound = min(bounds, key=bounds.__getitem__)
    running = bounds[bound]
    if spare_bytes is None:
        return Room(running, most, bound)
    paused = max(math.floor((spare_bytes - running * cost.running_bytes) / cost.paused_bytes), 0)
    return Room(running, min(running + paused, most), bound)


def why_on_the_driver(config: Config) -> str:
    """Return why the rollouts stay on the driver's node, or "" if they spread."""
    if config.rollout.nodes == "driver":
        return "rollout.nodes is driver"
    key = next(_settings_with_loopback_urls(config), "") if config.rollout.nodes == "auto" else ""
    return key and f"{key} names a server on loopback"


def takes_rollouts(config: Config, node: Node) -> bool:
    if why_on_the_driver(config):
        return not node.id
    is_chosen = config.rollout.nodes in ("auto", "all") or config.rollout.nodes in node.resources
    return is_chosen and node.cores != 0


def is_only_local(host: str) -> bool:
    """Return whether `host` means another machine on each node."""
    with suppress(ValueError):
        address = ip_address(host.strip("[]"))
        return address.is_loopback or address.is_unspecified
    return f".{host.lower()}".endswith(".localhost")


def _settings_with_loopback_urls(config: Config) -> Iterator[str]:
    rollout = config.rollout
    settings = {f"rollout.{name}": vars(rollout)[name] for name in ("mcp_servers", "environment", "environment_args")}
    if rollout.uses_a_sandbox:
        settings["sandbox.url"] = config.sandbox.url
    for path, value in leaves(settings):
        if any(map(is_only_local, URL_HOST.findall(str(value)))):
            yield ".".join(map(str, path))
