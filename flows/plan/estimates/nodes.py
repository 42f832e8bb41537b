"""`assign_nodes` lays the pools of slots onto the nodes at hand, or says why they do not fit."""

from collections.abc import Sequence

from conf.errors import Refusal
from flows.plan.types import Plan, Pool, Slot


def blocks(pool: Pool) -> list[range]:
    """Return the runs of a pool's slots that may not be split between nodes."""
    return [range(start, min(start + pool.block, pool.size)) for start in range(0, pool.size, pool.block)]


def slots_in_words(count: int, device: str) -> str:
    return f"{count} {'GPU' if device == 'cuda' else 'CPU slot'}{'' if count == 1 else 's'}"


def assign_nodes(pools: dict[str, Pool], nodes: Sequence[int], device: str) -> dict[Slot, int]:
    """Return each slot's node, given how many slots each node has. Large blocks choose first."""
    needed = sum(pool.size for pool in pools.values())
    if needed > sum(nodes):
        shares = ", ".join(f"{name} {pool.size}" for name, pool in pools.items() if pool.size)
        raise Refusal(f"The plan needs {slots_in_words(needed, device)} ({shares}); available: {sum(nodes)}.")
    free = list(nodes)
    node_of: dict[Slot, int] = {}
    for name, pool in sorted(pools.items(), key=lambda item: -item[1].block):
        first = 0  # the nodes before it have no room for a whole block
        for block in blocks(pool):
            candidates = range(first if len(block) == pool.block else 0, len(free))
            node = next((index for index in candidates if free[index] >= len(block)), None)
            if node is None:
                raise Refusal(
                    f"Tensor parallelism in pool '{name}' needs {slots_in_words(len(block), device)} on one node; "
                    f"available on any one node: {max(free)}."
                )
            free[node] -= len(block)
            first = node
            node_of |= {(name, slot): node for slot in block}
    return node_of


def cpus_needed(plan: Plan) -> int:
    """Return a CPU for each slot, and one for each process of a reward function or service."""
    callables = [placed.spec.settings for placed in plan.models.values() if not placed.slots]
    return plan.placement.total_gpus + sum(settings.num_cpu for settings in callables)
