"""A placement that gives the rollout slots of its own, for the refusal of one that does not."""

import copy
import math
from collections.abc import Callable, Iterator

from conf.errors import Refusal
from conf.schema import Config
from flows.plan.compiler.rounds import SharedSlots
from flows.plan.types import Hardware, Plan


def how_to_place_apart(
    shared: SharedSlots, config: Config, hardware: Hardware, plan_for: Callable[[Config], Plan]
) -> str:
    """The first candidate that compiles and fits. Without one, the sides as they are, and the slots that they take."""
    colocation = "'runtime.colocation=[" + ",".join(f"[{','.join(side)}]" for side in shared.sides) + "]'"
    sizes = {name: len(placed.slots) for name, placed in shared.placement.models.items() if placed.slots}
    for resized in _resizings(shared, sizes, sum(hardware.nodes or ())):
        changed = copy.deepcopy(config)
        changed.runtime.colocation = [list(side) for side in shared.sides]
        for name, size in resized.items():
            changed.models[name].num_gpu = size
        try:
            fits = plan_for(changed).fits is not False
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
    """Each model as it is; then the cluster split between the sides, with less and less of it for the rollout."""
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
