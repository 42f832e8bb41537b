"""The hardware that the settings describe, filled in from this machine where they are silent."""

import math
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import psutil

from conf.check import check_given_responses, check_ranges
from conf.errors import Refusal
from conf.schema import Config
from flows.plan.apart import how_to_place_apart
from flows.plan.compile import compile_plan
from flows.plan.footprint import GIB, USABLE_HOST_SHARE
from flows.plan.rounds import SharedSlots
from flows.plan.types import Hardware, Plan


def plan_for(config: Config, found: Hardware | None = None) -> Plan:
    """The plan for the hardware that was `found`, or without it for what the settings describe."""
    hardware = hardware_for(config, found)
    try:
        return compile_on(config, hardware)
    except SharedSlots as shared:
        advice = how_to_place_apart(shared, config, hardware, lambda changed: compile_on(changed, hardware))
        raise Refusal(f"{shared}\n{advice}") from None


def hardware_for(config: Config, found: Hardware | None = None) -> Hardware:
    check_ranges(config)  # a program may have changed them since they were loaded
    check_given_responses(config)
    cluster = config.cluster
    hardware = found or described_hardware(config)

    def size(setting_gb: float | None, known: float | None) -> float | None:
        """A setting may hold a run to less than was found, but cannot give it more."""
        return min(setting_gb * GIB, (found and known) or math.inf) if setting_gb else known

    return replace(
        hardware,
        slot_bytes=size(cluster.gpu_memory_gb, hardware.slot_bytes),
        host_bytes=size(cluster.host_memory_gb, hardware.host_bytes),
    )


def compile_on(config: Config, hardware: Hardware) -> Plan:
    plan = compile_plan(config, hardware)
    if hardware.device == "cpu" and hardware.slot_bytes is None and hardware.host_bytes:
        # CPU slots share their node's memory, so how much one has depends on how many there are.
        sharing = min(plan.placement.total_gpus, max(hardware.nodes or (plan.placement.total_gpus,)))
        slot_bytes = USABLE_HOST_SHARE * hardware.host_bytes / max(sharing, 1)
        return compile_plan(config, replace(hardware, slot_bytes=slot_bytes))
    return plan


def described_hardware(config: Config) -> Hardware:
    cluster = config.cluster
    here = local_hardware(cluster.device)
    nodes = (cluster.gpus_per_node,) * (cluster.num_nodes or 1) if cluster.gpus_per_node else None
    elsewhere = cluster.address or (cluster.num_nodes or 1) > 1 or here.nodes == (0,)
    if elsewhere:
        return Hardware("cuda" if cluster.device == "auto" and cluster.gpu_memory_gb else here.device, nodes)
    return replace(here, nodes=nodes or here.nodes)


def embedded_hardware(config: Config) -> Hardware:
    cluster = config.cluster
    here = local_hardware(cluster.device)
    if not cluster.gpus_per_node:
        return here
    if here.nodes is None:
        return replace(here, nodes=(cluster.gpus_per_node * (cluster.num_nodes or 1),))
    return replace(here, nodes=(min(*here.nodes, cluster.gpus_per_node),))


def local_hardware(device: str) -> Hardware:
    """This machine. As CPU slots it offers as many as are asked for."""
    gpus = [] if device == "cpu" else gpu_memory(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if gpus or device == "cuda":
        return Hardware("cuda", (len(gpus),), min(gpus, default=None), host_memory())
    return Hardware("cpu", None, None, host_memory())


def gpu_memory(visible: str | None) -> list[float]:
    """The bytes of each visible GPU. Asking `nvidia-smi` spares the driver a CUDA context."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    try:
        rows = [line.split(", ") for line in subprocess.check_output(query, text=True, timeout=20).splitlines()]
        gpus = [(index, uuid, float(mebibytes) * 2**20) for index, uuid, mebibytes in rows]
    except (subprocess.SubprocessError, OSError, ValueError):
        return []
    names = [name.strip() for name in (visible or "").split(",") if name.strip()]
    return [
        size
        for index, uuid, size in gpus
        if visible is None
        or any(name == index or (name.startswith("GPU-") and uuid.startswith(name)) for name in names)
    ]


def host_memory() -> float:
    """A container's limit counts, where there is one."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.is_file() else ""
    return float(min(psutil.virtual_memory().total, int(text) if text.isdigit() else float("inf")))
