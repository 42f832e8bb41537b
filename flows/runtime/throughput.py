"""An episode's speed: tokens a second, model FLOP utilisation, and how long each slot stood idle."""

from statistics import fmean
from typing import Any

from flows.plan.types import Plan, Slot


def throughput(plan: Plan, steps: list[dict[str, Any]], seconds: float, slot_flops: float | None) -> dict[str, Any]:
    computing: dict[Slot, list[tuple[float, float]]] = {}
    tokens = flops = 0.0
    for step in steps:
        if step["kind"] != "run" or not step["model"]:
            continue
        placed = plan.models[step["model"]]
        for rank in step["ranks"] if placed.slots else ():
            spans = computing.setdefault((placed.pool, placed.slots[rank["rank"]]), [])
            spans.append((step["start"], min(step["end"], step["start"] + rank["seconds"] - rank["wait_s"])))
            flops += rank["flops"]
            tokens += rank["tokens"] if rank["rank"] % placed.spec.replica_size == 0 else 0
    idle = {
        name: [
            round(1 - sum(end - start for start, end in computing.get((name, slot), ())) / seconds, 4)
            for slot in range(pool.size)
        ]
        for name, pool in plan.placement.pools.items()
        if pool.size
    }
    slots = max(plan.placement.total_gpus, 1)
    by_pool = {"pool_idle_share": {name: round(fmean(shares), 4) for name, shares in idle.items()}}
    return {
        "tokens_per_second": tokens / seconds,
        "mfu": flops / (seconds * slots * slot_flops) if slot_flops else None,
        "idle_share": sum(map(sum, idle.values())) / slots,
        "slot_idle_share": idle,
        **(by_pool if plan.rounds else {}),
    }
