"""A plan's hardware is what the settings describe, filled in from this machine where they are silent."""

import copy
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from conf.check import check_given_responses, check_ranges
from conf.errors import Refusal
from conf.schema import Config
from flows.plan.compiler.compile import compile_plan
from flows.plan.compiler.rounds import SharedSlots
from flows.plan.estimates.estimate import gib
from flows.plan.estimates.footprint import GIB, USABLE_HOST_SHARE
from flows.plan.estimates.recomputation import is_left_open
from flows.plan.gpus import Gpus, find_gpus
from flows.plan.types import Hardware, Plan
from stages.backends.sglang.interpreter import find_installs
from stages.processes.remote import Node

# Such a GPU is mostly there for the screen. A run that outgrows a larger one would take too long on a CPU.
SMALL_GPU_BYTES = 5 * GIB


def plan_for(config: Config, found: Hardware | None = None) -> Plan:
    """Return the plan for the hardware that was `found`, or without it for what the settings describe."""
    hardware = hardware_for(config, found)
    try:
        plan = compile_on(config, hardware)
        return _with_all_layers_recomputed(plan, config) or plan
    except SharedSlots as shared:
        raise Refusal(f"{shared}\n{_how_to_place_apart(shared, config, hardware)}") from None


def _with_all_layers_recomputed(plan: Plan, config: Config) -> Plan | None:
    """Return a plan that fits where `plan` does not, since room for its activations took more offloads."""
    trainers = [name for name, placed in plan.models.items() if placed.spec.trains]
    left_open = [name for name in trainers if is_left_open(config.models[name], plan.hardware)]
    if plan.fits is not False or not left_open:
        return None
    recomputing = {name: replace(config.models[name], gradient_checkpointing=True) for name in left_open}
    other = compile_on(replace(config, models=config.models | recomputing), plan.hardware)
    return other if other.fits else None


def hardware_for(config: Config, found: Hardware | None = None) -> Hardware:
    check_ranges(config)  # a program may have changed them since they were loaded
    check_given_responses(config)
    cluster = config.cluster
    hardware = found or described_hardware(config)

    def size(setting_gb: float | None, known: float | None) -> float | None:
        """Return the bytes that a run may use. A setting can lower what was found, but cannot raise it."""
        return min(setting_gb * GIB, (found and known) or math.inf) if setting_gb else known

    return replace(
        hardware,
        slot_bytes=size(cluster.gpu_memory_gb, hardware.slot_bytes),
        host_bytes=size(cluster.host_memory_gb, hardware.host_bytes),
        machines=tuple(node._replace(memory=size(cluster.host_memory_gb, node.memory)) for node in hardware.machines),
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
    """Return the hardware that the settings describe. It is this machine, unless they describe more than that."""
    cluster = config.cluster
    nodes = (cluster.gpus_per_node,) * (cluster.num_nodes or 1) if cluster.gpus_per_node else None
    if cluster.address or (cluster.num_nodes or 1) > 1:
        has_gpus = cluster.device == "cuda" or (cluster.device == "auto" and cluster.gpu_memory_gb)
        return Hardware("cuda" if has_gpus else local_hardware(cluster.device).device, nodes)
    here = local_hardware(cluster.device)
    if here.nodes == (0,):
        return Hardware("cuda", nodes, gpu_obstacle=here.gpu_obstacle)
    if nodes and here.nodes and nodes > here.nodes:
        return replace(here, nodes=nodes, old_gpus=False)
    here = _for_this_run(here, config)
    return replace(here, nodes=nodes or here.nodes)


def embedded_hardware(config: Config) -> Hardware:
    cluster = config.cluster
    here = _for_this_run(local_hardware(cluster.device), config)
    if not cluster.gpus_per_node:
        return here
    if here.nodes is None:
        return replace(here, nodes=(cluster.gpus_per_node * (cluster.num_nodes or 1),))
    return replace(here, nodes=(min(*here.nodes, cluster.gpus_per_node),))


def local_hardware(device: str) -> Hardware:
    """Return this machine, with the GPUs that torch can use. As CPU slots it offers as many as are asked for."""
    gpus = Gpus() if device == "cpu" else find_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    here = Node("", "", len(os.sched_getaffinity(0)), host_memory())
    if gpus.sizes or device == "cuda":
        smallest = min(gpus.sizes, default=None)
        return Hardware("cuda", (len(gpus.sizes),), smallest, here.memory, not gpus.bf16, gpus.obstacle, {}, (here,))
    return Hardware("cpu", None, None, here.memory, gpu_obstacle=gpus.obstacle, machines=(here,))


def _for_this_run(here: Hardware, config: Config) -> Hardware:
    """Return this machine with its SGLang, or as CPU slots if the run outgrows a small GPU that it need not use."""
    size = here.slot_bytes
    if here.device == "cpu" or not size:
        return here
    here = replace(here, sglang=find_installs(config))
    may_leave_it = config.cluster.device == "auto" and config.plan.require_fit and not config.plan.search
    if may_leave_it and size < SMALL_GPU_BYTES:
        obstacle = f"The GPU's {gib(size)} are too few for this run. cluster.device=cuda shows by how much."
        cpus = replace(local_hardware("cpu"), gpu_obstacle=obstacle)
        with suppress(Refusal):  # the caller's own plan meets it again
            if plan_for(config, here).fits is False and plan_for(config, cpus).fits:
                return cpus
    return here


def host_memory() -> float:
    """Return the machine's memory, or its container's limit if that is lower."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.is_file() else ""
    return float(min(psutil.virtual_memory().total, int(text) if text.isdigit() else float("inf")))


def _how_to_place_apart(shared: SharedSlots, config: Config, hardware: Hardware) -> str:
    """Suggest the first placement that compiles and fits. Without one, say how many slots the two sides take."""
    colocation = "'runtime.colocation=[" + ",".join(f"[{','.join(side)}]" for side in shared.sides) + "]'"
    sizes = {name: len(placed.slots) for name, placed in shared.placement.models.items() if placed.slots}
    for resized in _resizings(shared, sizes, sum(hardware.nodes or ())):
        changed = copy.deepcopy(config)
        changed.runtime.colocation = [list(side) for side in shared.sides]
        for name, size in resized.items():
            changed.models[name].num_gpu = size
        try:
            fits = compile_on(changed, hardware).fits is not False
        except Refusal:
            continue
        if fits:
            overrides = [f"models.{name}.num_gpu={size}" for name, size in resized.items() if size != sizes[name]]
            return f"To run ahead, this placement works:\n  {' '.join([colocation, *overrides])}"
    needed = sum(max(sizes[name] for name in side) for side in shared.sides)
    per_node = max(hardware.nodes or (0,))
    nodes = f" cluster.num_nodes={math.ceil(needed / per_node)}" if per_node else ""
    return f"To run ahead, it takes {needed} slots, since no split of this cluster fits:\n  {colocation}{nodes}"


def _resizings(shared: SharedSlots, sizes: dict[str, int], available: int) -> Iterator[dict[str, int]]:
    """Yield the models' sizes as they are, then splits of the cluster that leave the rollout less and less."""
    yield sizes
    for share in (2, 4, 8):
        room = available // share, available - available // share
        resized = {}
        for side, slots in zip(shared.sides, room, strict=True):
            for name in side:
                width = shared.placement.models[name].spec.rank_multiple
                resized[name] = min(sizes[name], slots // width * width)
        if all(resized.values()):
            yield resized
