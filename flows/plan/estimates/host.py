"""What a run keeps in each node's host memory."""

from collections import Counter

from flows.plan.estimates.footprint import GIB, PROCESS_BYTES, SNAPSHOT_BYTES
from flows.plan.estimates.memory import Memory
from flows.plan.steps import Step
from flows.plan.types import Hardware, Slot

WORKER_HOST_BYTES = 4.0 * GIB  # the host's side of a CUDA process
USES = ("processes", "offloaded", "optimizer", "save_snapshot", "loading")


def host_bytes_by_use(
    node_of: dict[Slot, int],
    offloaded: dict[Slot, float],
    evaluation: tuple[Step, ...],
    memory: Memory,
    hardware: Hardware,
) -> list[dict[str, float]]:
    nodes = [dict.fromkeys(USES, 0.0) for _ in range(max(node_of.values(), default=-1) + 1)]
    on_gpus, models = hardware.device == "cuda", memory.placement.models

    def ranks_by_node(model: str) -> Counter[int]:
        return Counter(node_of[place] for place in models[model].places if place in node_of)

    def add(use: str, model: str, per_rank: float) -> None:
        for node, ranks in ranks_by_node(model).items():
            nodes[node][use] += ranks * per_rank

    per_process = WORKER_HOST_BYTES if on_gpus else PROCESS_BYTES["cpu"]
    for worker_group in memory.placement.worker_groups.values():
        add("processes", worker_group.models[0], per_process)
    for name in (name for name, placed in models.items() if placed.spec.in_server):
        add("processes", name, per_process)
        if any(step.kind == "set_aside" and step.model == name for step in evaluation):
            add("offloaded", name, memory.size((name, "weights")))
    for place, size in offloaded.items():
        nodes[node_of[place]]["offloaded"] += size
    for name, footprint in memory.footprints.items():
        if on_gpus:
            add("save_snapshot", name, footprint.trained * SNAPSHOT_BYTES / footprint.placed.ranks)
        if not footprint.part("optimizer"):
            add("optimizer", name, footprint.optimizer + footprint.gradients)
        # Models load in turn, and each rank converts one tensor at a time. The files are only mapped, and the kernel
        # drops their pages when memory is wanted.
        for node, ranks in ranks_by_node(name).items():
            nodes[node]["loading"] = max(nodes[node]["loading"], ranks * 4 * footprint.shape.largest_tensor)
    return nodes
